import pytest

from support.resp import Error


def transact(client, *commands):
    assert client("MULTI") == "OK"
    for command in commands:
        assert client(command) == "QUEUED"
    return client("EXEC")


def test_nothing_happens_before_exec(r, local):
    r("MULTI")
    r("SET k v")
    assert local.client()("GET k") is None
    assert r("EXEC") == ["OK"]
    assert r("GET k") == b"v"


def test_discard_forgets_the_queue(r):
    r("MULTI")
    r("SET k v")
    assert r("DISCARD") == "OK"
    assert transact(r, "GET k") == [None]


def test_a_failing_command_does_not_stop_the_rest(r):
    first, failure, last = transact(r, "SET k v", "LPOP k", "GET k")
    assert (first, last) == ("OK", b"v")
    assert failure.text.startswith("WRONGTYPE")


@pytest.mark.parametrize("bad", ["NONSENSE", "GET"])
def test_a_command_that_cannot_be_queued_aborts(r, bad):
    r("MULTI")
    r("SET k v")
    assert isinstance(r(bad), Error)
    assert r("EXEC") == Error("EXECABORT Transaction discarded because of previous errors.")
    assert transact(r, "GET k") == [None]


def test_misplaced_controls_are_refused_and_abort_nothing(r):
    assert r("EXEC") == Error("ERR EXEC without MULTI")
    assert r("DISCARD") == Error("ERR DISCARD without MULTI")
    r("MULTI")
    assert r("MULTI") == Error("ERR MULTI calls can not be nested")
    assert r("WATCH k") == Error("ERR WATCH inside MULTI is not allowed")
    assert r("EXEC") == []


def test_select_inside_lasts_beyond_exec(r, local):
    assert transact(r, "SET k zero", "SELECT 1", "SET k one") == ["OK"] * 3
    assert (r("GET k"), local.client()("GET k")) == (b"one", b"zero")


def test_only_writes_are_logged_and_as_one_group(r, local):
    transact(r, "GET k")
    assert local.effects() == []
    transact(r, "RPUSH q a", "LLEN q", "BLPOP q 0")
    logged = [b" ".join(effect) for effect in local.effects()]
    assert logged == [b"SELECT 0", b"MULTI", b"RPUSH q a", b"LPOP q", b"EXEC"]


@pytest.mark.parametrize(
    ("command", "spoils"),
    [
        ("RPUSH k b", True),
        ("DEL k", True),
        ("EXPIRE k 9", True),
        ("LRANGE k 0 -1", False),
        ("LREM k 0 absent", False),
        ("SET other v", False),
    ],
)
def test_only_a_change_spoils_a_watch(r, local, command, spoils):
    r("RPUSH k a")
    r("WATCH k")
    local.client()(command)
    assert transact(r, "PING") == (None if spoils else ["PONG"])


@pytest.mark.parametrize(("before", "after", "outcome"), [(0, 20, None), (20, 0, [])])
def test_expiry_spoils_only_a_watch_that_saw_the_key(r, local, before, after, outcome):
    r("SET k v PX 10")
    local.advance(before)
    r("WATCH k")
    local.advance(after)
    assert transact(r) == outcome


@pytest.mark.parametrize(("watched", "outcome"), [("k", None), ("absent", [])])
def test_a_flush_spoils_only_watches_on_keys_that_existed(r, local, watched, outcome):
    r("SET k v")
    r("WATCH", watched)
    local.keyspace.database(0).flush()
    assert transact(r) == outcome


def test_a_watch_stays_with_its_db(r):
    for command in ["WATCH k", "SET k v", "SELECT 1"]:
        r(command)
    assert transact(r) is None


@pytest.mark.parametrize("ending", [["UNWATCH"], ["MULTI", "EXEC"], ["MULTI", "DISCARD"]])
def test_watches_end(r, local, ending):
    for command in ["WATCH k", *ending, "SET k v"]:
        r(command)
    assert transact(r) == []
    assert not local.keyspace.database(0).watches.by_key
