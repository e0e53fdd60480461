import pytest

from support.local import LocalServer

ARRIVALS = ["MOVE k 7", "COPY k k DB 7", "SWAPDB 0 7"]


@pytest.mark.parametrize("arrival", ARRIVALS)
def test_a_db_counts_and_expires_however_its_first_key_came(arrival):
    local = LocalServer(databases=1000)
    r, keyspace = local.client(), local.keyspace
    empty = keyspace.footprint()
    r("SET", "k", "x" * 10_000, "PX", 100)
    r(arrival)
    r("DEL k")
    assert [db.index for db in keyspace.in_use] == [0, 7]
    assert keyspace.footprint() > empty + 10_000
    local.advance(101)
    local.run_expiry_cycle()
    assert keyspace.database(7).size() == 0
