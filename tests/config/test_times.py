import pytest

from shardkv.config.times import Duration, format_time, parse_time


@pytest.mark.parametrize(
    ("text", "time"),
    [
        ("1772375400", 1772375400000),
        ("1772375400.0129", 1772375400012),
        ("2026-03-01T14:30:00Z", 1772375400000),
        ("2026-03-01 16:30:00.25+02:00", 1772375400250),
        ("10m ago", -600_000),
        ("1h30m ago", -5_400_000),
        ("2 Days 1 sec ago", -172_801_000),
        ("0", 1),
    ],
)
def test_a_time_is_read(text, time):
    assert parse_time(text) == time


@pytest.mark.parametrize(
    "text", ["", "ago", "10m", "10 ago", "-5", "nan", "5ms ago", "1772375400000"]
)
def test_a_bad_time_is_refused(text):
    with pytest.raises(ValueError, match=r"Unix seconds|counts seconds"):
        parse_time(text)


def test_a_time_that_is_shown_reads_back_exactly():
    assert format_time(1772375400001) == "2026-03-01T14:30:00.001Z"
    assert all(
        parse_time(format_time(time)) == time for time in range(1772375400000, 1772375401000)
    )


def test_a_duration_needs_a_unit():
    kind = Duration()
    shown = [kind.show(kind.read(text)) for text in ("24h", "7d", "90s", "1h30m", "0", "off")]
    assert shown == ["24h", "168h", "90s", "90m", "0", "0"]
    with pytest.raises(ValueError, match="such as 90s"):
        kind.read("24")
