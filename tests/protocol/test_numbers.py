import math
import random
import struct
import sys

import pytest

from shardkv.protocol.errors import ReplyError
from shardkv.protocol.numbers import as_float, as_int, format_double, format_int, parse_int_between
from support.resp import Error

EDGES = [0, 1, -1, 10**18 - 1, 10**18, -(10**18), 2**63 - 1, -(2**63)]
NOT_DOUBLES = [b"", b" 1", b"1 ", b"nan", b"1e400", b"1e-400", b"1_0", b".", b"-.", b"0x", b"1e"]


def random_doubles(count):
    rng = random.Random(1)
    for _ in range(count):
        any_bits = struct.unpack("d", rng.randbytes(8))[0]
        if abs(any_bits) >= sys.float_info.min:
            yield any_bits
        yield rng.randrange(1, 10 ** rng.randint(1, 16)) / 10 ** rng.randint(1, 6)
        yield rng.uniform(-1, 1) * 10 ** rng.randint(-12, 25)
        yield float(f"{rng.randrange(10 ** rng.randint(1, 15))}e{rng.randint(-20, 20)}")


@pytest.mark.parametrize("number", EDGES)
def test_integers_round_trip(number):
    assert format_int(number) == b"%d" % number
    assert as_int(b"%d" % number) == number


@pytest.mark.parametrize(
    "text", ["", "-", "-0", "01", "+1", " 1", "1 ", "1_0", "1.0", 2**63, -(2**63) - 1, 10**20]
)
def test_only_canonical_integers_are_read(text):
    assert as_int(str(text).encode()) is None


def test_every_group_of_digits_is_written():
    for number in range(20_000):
        assert format_int(number) == b"%d" % number


def test_a_range_error_names_the_range():
    assert parse_int_between(b"5", 1, 5) == 5
    with pytest.raises(ReplyError, match="between 1 and 5"):
        parse_int_between(b"6", 1, 5)


@pytest.mark.parametrize(
    ("text", "number"),
    [(b"-.5", -0.5), (b"+5.", 5), (b"1E3", 1000), (b"0x1.8p1", 3), (b"-Infinity", -math.inf)],
)
def test_doubles_are_read_as_strtod_reads_them(text, number):
    assert as_float(text) == number


def test_plain_decimals_are_rounded_once():
    rng = random.Random(1)
    for _ in range(3000):
        whole, fraction = ("".join(rng.choices("0123456789", k=rng.randint(1, 20))) for _ in "ab")
        text = rng.choice(["", "-"]) + whole + "." + fraction[rng.randrange(20) :]
        assert repr(as_float(text.encode())) == repr(float(text))


@pytest.mark.parametrize("text", NOT_DOUBLES)
def test_what_is_no_double(text):
    assert as_float(text) is None


@pytest.mark.timeout(10)
def test_a_long_run_of_digits_is_refused_quickly():
    assert as_float(b"1" * 200_000 + b"x") is None
    assert as_float(b"0x" + b"1" * 200_000 + b"x") is None


@pytest.mark.parametrize(
    "text",
    ["-0", "3", "0.1", "0.000001", "1e-7", "12345.678", "1e+20", "1.5e+300", "5e-324", "-inf"],
)
def test_notation(text):
    assert format_double(float(text)) == text.encode()


def test_digits_are_those_of_grisu_even_where_fewer_would_do():
    assert format_double(9.4570566e19) == b"94570566000000010000"


def test_doubles_round_trip():
    for number in random_doubles(2000):
        assert as_float(format_double(number)) == number


def test_doubles_are_spelled_as_redis_spells_them(reference):
    wire = reference.wire()
    for number in random_doubles(1000):
        wire("ZADD", "k", repr(number), "m")
        assert format_double(number) == wire("ZSCORE k m")


def test_redis_refuses_the_same_doubles(reference):
    wire = reference.wire()
    for text in NOT_DOUBLES:
        assert isinstance(wire("ZADD", "k", text, "m"), Error), text
