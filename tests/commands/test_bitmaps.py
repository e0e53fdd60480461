import operator
import random

import pytest

from shardkv.engine.registry import COMMANDS
from support.resp import Error

BAD_OFFSET = Error("ERR bit offset is not an integer or out of range")


def spelled(data):
    return "".join(f"{byte:08b}" for byte in data)


def test_setbit_logs_only_a_change(local, r):
    assert r("SETBIT k 9 0") == 0
    assert r("SETBIT k 9 1") == 0
    assert r("GET k") == b"\0\x40"
    assert len(local.effects()) == 3  # with SELECT
    assert r("SETBIT k 9 1") == r("GETBIT k 9") == 1
    assert r("BITFIELD k SET u1 9 1") == [1]
    assert local.effects() == []


@pytest.mark.parametrize("offset", [-1, 2**32, 2**63 - 1, "x"])
def test_offsets_are_bounded(r, offset):
    assert r("SETBIT", "k", offset, 1) == BAD_OFFSET
    assert r("BITFIELD", "k", "SET", "i64", f"#{offset}", 1) == BAD_OFFSET
    assert r("EXISTS k") == 0


@pytest.mark.parametrize("edited", [False, True])
def test_counting_and_finding_across_long_runs(r, edited):
    rng = random.Random(1)
    runs = [bytes([byte]) * rng.randrange(20_000) + rng.randbytes(1) for byte in (0, 255, 0, 255)]
    r("SET", "k", b"".join(runs))
    if edited:
        r("SETRANGE", "k", 0, runs[0])
    bits = spelled(b"".join(runs))
    for _ in range(100):
        first = rng.randrange(len(bits))
        last = first + rng.randrange(rng.choice([20, len(bits)]))
        assert r("BITCOUNT", "k", first, last, "BIT") == bits.count("1", first, last + 1)
        for bit in "01":
            assert r("BITPOS", "k", bit, first, last, "BIT") == bits.find(bit, first, last + 1)


def test_zeros_follow_a_string_unless_an_end_is_given(r):
    r("SET", "k", b"\xff\xff")
    assert r("BITPOS k 0") == r("BITPOS k 0 1") == 16
    assert r("BITPOS k 0 0 -1") == r("BITPOS k 0 2") == -1
    assert (r("BITPOS missing 0"), r("BITPOS missing 1")) == (0, -1)


@pytest.mark.parametrize(
    ("name", "operation"), [("AND", operator.and_), ("OR", operator.or_), ("XOR", operator.xor)]
)
def test_bitop_pads_the_shorter_source(r, name, operation):
    rng = random.Random(2)
    short, long = rng.randbytes(9000), rng.randbytes(20_001)
    r("MSET", "a", short, "b", long)
    assert r("BITOP", name, "a", "a", "b") == len(long)
    assert r("GET a") == bytes(map(operation, short.ljust(len(long), b"\0"), long))


def test_bitop_not(r):
    r("SET", "k", b"\x0f\0")
    assert r("BITOP NOT k k") == 2
    assert r("GET k") == b"\xf0\xff"
    assert r("BITOP NOT k missing") == r("EXISTS k") == 0


@pytest.mark.parametrize(
    ("overflow", "results"), [("WRAP", [-126, 126]), ("SAT", [127, -128]), ("FAIL", [None, None])]
)
def test_bitfield_overflow(r, overflow, results):
    r("BITFIELD k SET i8 3 120 SET i8 11 -120")
    assert r(f"BITFIELD k OVERFLOW {overflow} INCRBY i8 3 10 INCRBY i8 11 -10") == results


def test_bitfield_leaves_neighbouring_bits_alone(r):
    r("SET", "k", b"\xff" * 10)
    assert r("BITFIELD k SET i64 5 0 GET u8 #0 GET u8 76") == [-1, 0xF8, 0xF0]
    assert spelled(r("GET k")) == "1" * 5 + "0" * 64 + "1" * 11


def test_reading_fields_writes_nothing(r):
    assert r("BITFIELD k GET u8 100") == [0]
    assert r("BITFIELD_RO k SET u8 0 1") == Error(
        "ERR BITFIELD_RO only supports the GET subcommand"
    )
    assert r("EXISTS k") == 0
    locate = COMMANDS[b"bitfield"].locate_keys
    assert locate(b"k GET u8 0".split()) == [(b"k", "RO access")]
    assert locate(b"k GET u8 0 SET u8 0 1".split()) == [(b"k", "RW access update")]
