import pytest

from support.resp import Error

CORRUPT = Error("INVALIDOBJ Corrupted HLL object detected")
STALE_HEADER = b"HYLL\x01" + bytes(10) + b"\x80"


def test_the_bytes_are_those_of_redis(r):
    assert r("PFADD k a b c") == 1
    assert r("PFADD k b") == 0
    assert r("GET k") == STALE_HEADER + bytes.fromhex("60f38050b1844bfb80425a")
    assert r("PFCOUNT k") == 3
    assert r("GET k")[8:16] == (3).to_bytes(8, "little")


def test_a_crowded_sparse_one_equals_that_of_redis(r, local, reference):
    theirs = reference.wire()
    for batch in range(8):
        elements = range(batch * 300, batch * 300 + 300)
        for command in [("PFADD", "k", *elements), ("PFMERGE", f"m{batch}", "k"), ("PFCOUNT", "k")]:
            assert r(*command) == theirs(*command)
            assert r("GET", command[1]) == theirs("GET", command[1])


def test_it_turns_dense_at_the_limit_and_keeps_its_deadline(r, local):
    local.configure(hll_sparse_max_bytes=100)
    r("PFADD k")
    r("EXPIRE k 50")
    r("PFADD", "k", *range(10))
    assert r("PFDEBUG ENCODING k") == "sparse"
    r("PFADD", "k", *range(5000))
    assert r("PFDEBUG ENCODING k") == "dense"
    assert r("PFCOUNT k") == pytest.approx(5000, rel=0.03)
    assert r("TTL k") == 50


@pytest.mark.parametrize("dense", ["", "a", "b", "ab"])
def test_a_union_has_the_registers_of_all_the_elements(r, dense):
    r("PFADD", "a", *range(200))
    r("PFADD", "b", *range(100, 300))
    r("PFADD", "all", *range(300))
    for name in dense:
        assert r("PFDEBUG", "TODENSE", name) == 1
    assert r("PFCOUNT a b missing") == r("PFCOUNT all")
    assert r("PFMERGE a b missing") == "OK"
    assert r("PFDEBUG ENCODING a") == ("dense" if dense else "sparse")
    assert r("PFDEBUG GETREG a") == r("PFDEBUG GETREG all")


def test_only_a_count_that_was_worked_out_is_logged(r, local):
    r("PFADD k a")
    local.effects()
    assert r("PFCOUNT k") == r("PFCOUNT k") == 1
    assert local.effects() == [[b"PFCOUNT", b"k"]]


@pytest.mark.parametrize("text", [b"", b"x" * 20, b"HYLL\x02" + bytes(13), b"HYLL" + bytes(99)])
def test_other_strings_are_refused(r, text):
    r("SET", "k", text)
    refusal = Error("WRONGTYPE Key is not a valid HyperLogLog string value.")
    assert r("PFADD k a") == r("PFCOUNT k") == r("PFMERGE j k") == refusal


@pytest.mark.parametrize("runs", [b"", b"\x7f", b"\x7f\xfe", b"\x7f\xff\x83", b"\x7f\xff" * 99])
def test_runs_that_do_not_cover_the_registers_are_corrupt(r, runs):
    r("SET", "k", STALE_HEADER + runs)
    assert r("PFCOUNT k") == r("PFCOUNT k j") == r("PFMERGE j k") == CORRUPT
    assert r("EXISTS j") == 0


def test_an_addition_that_meets_corruption_changes_nothing(r):
    half = STALE_HEADER + b"\x3f" * 150
    r("SET", "k", half)
    r("APPEND", "k", b"\x3f")
    assert r("PFADD", "k", *range(50)) == CORRUPT
    assert r("GET k") == half + b"\x3f"


def test_the_self_test_passes(r):
    assert r("PFSELFTEST") == "OK"


def test_a_merge_keeps_the_higher_of_any_two_ranks(r):
    ranks = {"a": [n % 64 for n in range(16384)], "b": [n // 64 % 64 for n in range(16384)]}
    for name, registers in ranks.items():
        number = sum(rank << 6 * index for index, rank in enumerate(registers))
        r("SET", name, b"HYLL" + bytes(12) + number.to_bytes(12288, "little"))
    r("PFMERGE both a b")
    assert r("PFDEBUG GETREG both") == list(map(max, ranks["a"], ranks["b"]))
