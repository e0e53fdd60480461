import pytest

from shardkv.persistence.replay import Replayer
from shardkv.store.journal import CallbackSink
from support.local import LocalServer


def listen(local, dbs=None):
    batches = []

    def accept(batch):
        batches.append(batch)
        return True

    local.keyspace.journal.add_sink(CallbackSink(accept, dbs and frozenset(dbs)))
    return batches


def replayed(batches):
    """Each batch is replayed by itself, so it can rely on no earlier SELECT."""
    copy = LocalServer()
    for batch in batches:
        Replayer(copy.context).run(b"".join(batch.pieces))
    return contents(copy)


def contents(local):
    dbs = local.keyspace.owned
    return {(db.index, entry.key): entry.content for db in dbs for entry in db.entries()}


@pytest.mark.parametrize("dbs", [{0}, {1}, {2}, {1, 2}, {0, 1, 2}])
def test_some_dbs_can_be_followed_beside_a_sink_for_all(local, r, dbs):
    everything, some = listen(local), listen(local, dbs)
    turns = [
        ["SET a 1", "SELECT 1", "SET b 2"],
        ["INCR b", "COPY b c DB 2", "MOVE b 0"],
        ["MULTI", "SET d 4", "SELECT 2", "INCR c", "EXEC", "INCR c"],
        ["SWAPDB 1 2", "INCR d"],
        ["SWAPDB 0 1", "SELECT 0", "INCR c"],
    ]
    for number, turn in enumerate(turns):
        for command in turn:
            r(command)
        local.keyspace.journal.publish(1000 + number)
    assert [(batch.sequence, batch.time) for batch in everything] == [
        (number + 1, 1000 + number) for number in range(5)
    ]
    assert replayed(everything) == contents(local) and len(contents(local)) == 4
    assert replayed(some) == {at: value for at, value in contents(local).items() if at[0] in dbs}


def test_nothing_is_produced_for_a_db_that_no_sink_wants(local, r):
    batches = listen(local, {1})
    for command in ["SET a 1", "MULTI", "INCR a", "EXEC", "MOVE a 2", "SWAPDB 2 3"]:
        r(command)
    assert local.keyspace.journal.size() == 0
    r("SWAPDB 3 1")
    local.keyspace.journal.publish(0, b"id@3")
    assert [(batch.hold, batch.dbs()) for batch in batches] == [(b"id@3", {1})]
