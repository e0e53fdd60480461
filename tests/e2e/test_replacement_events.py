"""Redis 8's event classes `o` and `c`."""

import pytest

BOTH = [b"overwritten", b"type_changed"]


@pytest.mark.parametrize(
    ("line", "events"),
    [
        ("SET new 1", []),
        ("INCR string", []),
        ("APPEND string 1", []),
        ("SADD set 2", []),
        ("SET string 2 KEEPTTL", [b"overwritten"]),
        ("SUNIONSTORE set set", [b"overwritten"]),
        ("MSET set 1", BOTH),
        ("RENAME set string", BOTH),
        ("SORT set STORE string", BOTH),
        ("COPY set string REPLACE", BOTH),
    ],
)
def test_only_a_replaced_value_is_announced(reused_server, line, events):
    writer, listener = reused_server.wire(), reused_server.wire()
    writer("SET string 1")
    writer("SADD set 1")
    assert writer("CONFIG SET notify-keyspace-events Koc") == "OK"
    listener("PSUBSCRIBE *")
    writer(line)
    writer("PUBLISH end end")
    assert list(iter(lambda: listener.read()[3], b"end")) == events
