import pytest

from support.local import START
from support.resp import Error


@pytest.fixture(autouse=True)
def key(local, r):
    r("SET k v")
    local.effects()


@pytest.mark.parametrize(
    "request_",
    [
        "EXPIRE k 7",
        "PEXPIRE k 7000 NX",
        f"EXPIREAT k {START // 1000 + 7}",
        f"PEXPIREAT k {START + 7000} LT",
    ],
)
def test_every_form_is_logged_as_one_deadline(local, r, request_):
    assert r(request_) == 1
    assert local.effects() == [[b"PEXPIREAT", b"k", b"%d" % (START + 7000)]]
    assert (r("TTL k"), r("EXPIRETIME k")) == (7, START // 1000 + 7)


@pytest.mark.parametrize("request_", ["EXPIRE k 0", "PEXPIRE k -1", "EXPIREAT k 0"])
def test_a_deadline_that_has_passed_deletes(local, r, request_):
    assert r(request_) == 1
    assert local.effects() == [[b"DEL", b"k"]]
    assert r("TTL k") == -2


def test_a_replay_keeps_a_key_whose_deadline_has_passed(local, r):
    local.keyspace.execution.set_loading(True)
    r("PEXPIREAT k 0")
    assert r("GET k") == b"v"
    local.keyspace.execution.set_loading(False)
    assert r("GET k") is None


@pytest.mark.parametrize(
    ("condition", "without", "sooner", "same", "later"),
    [("NX", 1, 0, 0, 0), ("XX", 0, 1, 1, 1), ("GT", 0, 0, 0, 1), ("LT", 1, 1, 0, 0)],
)
def test_conditions(r, condition, without, sooner, same, later):
    assert r("EXPIRE", "k", 10, condition) == without
    for seconds, expected in [(5, sooner), (10, same), (15, later)]:
        r("EXPIRE k 10")
        assert r("EXPIRE", "k", seconds, condition) == expected
        assert r("TTL k") == (seconds if expected else 10)


def test_bad_arguments_change_nothing(r):
    assert "not compatible" in r("EXPIRE k 1 NX GT").text
    assert "not compatible" in r("EXPIRE k 1 LT GT").text
    assert r("EXPIRE k 1 soon") == Error("ERR Unsupported option soon")
    for seconds in [2**63 // 1000, -(2**63)]:
        assert r("EXPIRE", "k", seconds) == Error("ERR invalid expire time in 'expire' command")
    assert r("TTL k") == -1


def test_ttl_rounds_to_the_nearest_second(local, r):
    r("PEXPIRE k 1500")
    assert r("TTL k") == 2
    local.advance(1)
    assert (r("TTL k"), r("PTTL k")) == (1, 1499)


def test_the_latest_possible_deadline(r):
    r("PEXPIREAT", "k", 2**63 - 1)
    assert r("PEXPIRETIME k") == 2**63 - 1
    assert r("EXPIRETIME k") == (2**63 + 499) // 1000


def test_persist(local, r):
    assert r("PERSIST k") == 0
    r("EXPIRE k 1")
    assert r("PERSIST k") == 1
    local.advance(2000)
    local.run_expiry_cycle()
    assert r("GET k") == b"v"
