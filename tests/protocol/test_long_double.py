import platform
import random

import pytest

from shardkv.protocol.errors import ReplyError
from shardkv.protocol.long_double import add_long_doubles, check_finite

BAD = b"ERR the current value is bad"


def add(current, increment):
    try:
        return add_long_doubles(current, increment, BAD)
    except ReplyError as error:
        return error.text


@pytest.mark.parametrize(
    ("current", "increment", "total"),
    [
        (b"0.1", b"0.2", b"0.3"),
        (b"5.0e3", b"2.0e2", b"5200"),
        (b"1000.1", b"1.1", b"1001.19999999999999996"),
        (b"0.999999999999999999", b"0", b"1"),
        (b"-2.50", b"2.5", b"0"),
        (b"0", b"-1e-30", b"0"),
        (b"0x1p64", b"1", b"18446744073709551616"),
        (b"0x1p64", b"3", b"18446744073709551620"),
        (b"0e99999999", b"-.5", b"-0.5"),
    ],
)
def test_sums(current, increment, total):
    assert add(current, increment) == total


def test_the_largest_numbers_can_be_read_back():
    huge = add(b"1e4932", b"0")
    assert len(huge) in (4932, 4933)
    assert add(huge, b"-1e4932") == b"0"
    assert b"NaN or Infinity" in add(huge, huge)


@pytest.mark.parametrize("text", [b"", b" 1", b"nan", b"1e4933", b"1e-4999", b"1e" + b"9" * 5000])
def test_each_operand_has_its_own_error(text):
    assert add(text, b"1") == BAD
    assert add(b"1", text) == b"ERR value is not a valid float"


def test_infinities():
    assert b"NaN or Infinity" in add(b"inf", b"-1e4932")
    with pytest.raises(ReplyError, match="value is NaN or Infinity"):
        check_finite(b"-inf")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Redis's long double differs")
def test_sums_are_those_of_redis(reference):
    wire = reference.wire()
    rng = random.Random(1)
    for _ in range(1000):
        power = rng.choice([0, 0, 0, 20, -15, 4900, -4960])
        current, increment = (
            b"%.*fe%d" % (rng.randrange(25), rng.uniform(-99, 99), power + rng.randrange(32))
            for _ in range(2)
        )
        if rng.random() < 0.5:
            current, increment = (
                b"%.*f" % (rng.randrange(20), rng.uniform(-1, 1) * 10 ** rng.randrange(20))
                for _ in range(2)
            )
        wire("SET", "k", current)
        expected = wire("INCRBYFLOAT", "k", increment)
        if isinstance(expected, bytes):
            assert add(current, increment) == expected
        else:
            assert add(current, increment).startswith(b"ERR")
