import pytest

from shardkv.protocol.errors import ReplyError
from shardkv.store.keyspace import Keyspace
from shardkv.store.observers import KeyspaceObserver
from shardkv.store.snapshot import Snapshot, release
from shardkv.store.types.set.set import find_set, set_or_new
from shardkv.store.types.string.edited import Text, editable, slice_of
from shardkv.store.value import MISSING

NOW = 1_000_000
DELETION = b"*2\r\n$3\r\nDEL\r\n$1\r\nk\r\n"


@pytest.fixture
def keyspace():
    keyspace = Keyspace(2, [0, 1], KeyspaceObserver())
    keyspace.execution.now = NOW
    keyspace.journal.enabled = True
    return keyspace


@pytest.fixture
def db(keyspace):
    return keyspace.database(0)


def add_large_set(db, key):
    members = set_or_new(db, key)
    for number in range(5000):
        members.add(b"member:%d" % number)
    db.changed(key, members, b"sadd")


def append(db, key, piece):
    db.execution.writing = True
    text = editable(db.string_as_stored(key) or b"")
    text.write(text.size(), piece)
    db.changed(key, text, b"append")


def read_all(snapshot):
    entries = []
    while snapshot.read(entries, len(entries) + 100):
        pass
    return entries


def free_all(lazyfree):
    slices = 0
    while lazyfree.free_some():
        slices += 1
    return slices


def test_access_deletes_a_key_once_its_deadline_is_past(keyspace, db):
    db.set_string(b"k", b"v", deadline=NOW)
    assert db.string(b"k") == b"v"
    db.execution.now += 1
    assert db.size() == 1
    assert db.string(b"k") is None
    assert (db.size(), db.stats.expired) == (0, 1)
    assert keyspace.journal.take().endswith(DELETION)


def test_overwriting_a_due_key_logs_its_expiry_first(keyspace, db):
    db.set_string(b"k", b"old", deadline=NOW - 1)
    db.set_string(b"k", b"new")
    assert keyspace.journal.take().endswith(DELETION)
    assert db.string(b"k") == b"new"


@pytest.mark.parametrize(("mode", "seen"), [("paused", None), ("loading", b"v")])
def test_a_pause_or_a_replay_keeps_due_keys(keyspace, db, mode, seen):
    db.set_string(b"k", b"v", deadline=NOW - 1)
    db.execution.paused = mode == "paused"
    db.execution.set_loading(mode == "loading")
    assert db.string(b"k") == seen
    assert not keyspace.expire_some()
    assert db.size() == 1


def test_the_cycle_deletes_exactly_what_is_due_in_every_db(keyspace):
    for db in keyspace.owned:
        for number in range(1000):
            db.set_string(b"%d" % number, b"v", deadline=NOW + number)
        db.set_deadline(b"0", NOW + 5000)
        db.set_string(b"1", b"lasting")
    keyspace.execution.now += 600
    slices = 0
    while keyspace.expire_some():
        slices += 1
    assert slices > 2
    for db in keyspace.owned:
        assert (db.size(), db.stats.expired) == (402, 598)
        assert db.exists(b"0") and db.exists(b"1") and db.exists(b"600")


@pytest.mark.parametrize(("reading", "counts"), [(True, (2, 1)), (False, (0, 0))])
def test_only_reads_count_as_hits_and_misses(db, reading, counts):
    db.set_string(b"k", b"v")
    db.execution.reading = reading
    db.string(b"k")
    assert db.kind(b"other") == MISSING
    with pytest.raises(ReplyError, match="WRONGTYPE"):
        find_set(db, b"k")
    assert (db.stats.hits, db.stats.misses) == counts


@pytest.mark.parametrize(("touching", "idle"), [(True, 0), (False, 5)])
@pytest.mark.parametrize("reading", [True, False])
def test_reads_and_writes_reset_the_access_clock(db, reading, touching, idle):
    db.set_string(b"k", b"v")
    db.execution.now += 5000
    db.execution.reading, db.execution.touching = reading, touching
    if reading:
        db.string(b"k")
    else:
        db.set_string(b"k", b"w")
    assert db.access.idle_seconds(db.clock(b"k")) == idle


def test_frequency_decays_by_the_minute(db):
    db.access.by_frequency = True
    db.set_string(b"k", b"v")
    db.execution.now += 3 * 60_000
    assert db.access.frequency(db.clock(b"k")) == 2


@pytest.mark.parametrize(
    "discard",
    [lambda db: db.delete(b"k"), lambda db: db.set_string(b"k", b""), lambda db: db.flush()],
    ids=["delete", "overwrite", "flush"],
)
def test_a_large_value_leaves_the_count_at_once_and_is_freed_later(keyspace, db, discard):
    empty = keyspace.footprint()
    add_large_set(db, b"k")
    discard(db)
    assert keyspace.footprint() < empty + 100
    assert free_all(keyspace.lazyfree) > 1
    assert keyspace.lazyfree.pending() == 0


def test_a_large_edited_string_is_freed_at_once(keyspace, db):
    db.changed(b"k", Text(bytearray(1 << 20)), b"append")
    assert db.delete(b"k")
    assert keyspace.lazyfree.pending() == 0


def test_a_value_that_moves_is_not_freed(keyspace, db):
    add_large_set(db, b"k")
    db.place(b"other", db.take(b"k", b"rename_from"), b"rename_to")
    free_all(keyspace.lazyfree)
    assert len(find_set(db, b"other").members()) == 5000


def test_a_snapshot_does_not_see_later_edits(db):
    for key in (b"edited", b"moved"):
        append(db, key, b"x" * 500)
    snapshot = Snapshot([db])
    append(db, b"edited", b"late")
    db.place(b"new", db.take(b"moved", b"rename_from"), b"rename_to")
    append(db, b"new", b"late")
    entries = read_all(snapshot)
    append(db, b"edited", b"later")
    assert {entry.key: slice_of(entry.content, 0, 999) for entry in entries} == {
        b"edited": b"x" * 500,
        b"moved": b"x" * 500,
    }
    assert db.string(b"edited").endswith(b"xlatelater")


def test_a_released_value_is_edited_in_place_again(db):
    append(db, b"k", b"x" * 500)
    [entry] = read_all(Snapshot([db]))
    release(entry)
    append(db, b"k", b"y")
    assert db.string_as_stored(b"k") is entry.content


@pytest.mark.parametrize("discard", [lambda db: db.delete(b"k"), lambda db: db.flush()])
def test_garbage_spares_what_a_snapshot_has_yet_to_write(keyspace, db, discard):
    add_large_set(db, b"k")
    snapshot = Snapshot([db])
    discard(db)
    free_all(keyspace.lazyfree)
    [entry] = read_all(snapshot)
    free_all(keyspace.lazyfree)
    assert len(entry.content.members()) == 5000
