"""Commands on whole dbs and between dbs. Each is written once, wherever the other db lives."""

from typing import Final

from shardkv.engine.argspec import ALL_DBS, dbs_at, destination_db, destination_db_after
from shardkv.engine.call import Call
from shardkv.engine.command import FAST, GROWS, OWN, TRIES_DIRECTLY, WRITE
from shardkv.engine.conditions import LIMITED, RESTRICTED
from shardkv.engine.context import ServerContext
from shardkv.engine.events.tracked_keys import EVERY_DB
from shardkv.engine.keyspec import key
from shardkv.engine.procedures import (
    CLEAR_DB,
    EXISTS,
    FILL_DB,
    FLUSH_OWNED,
    PACK_DB,
    PLACE,
    PLACE_IF_ABSENT,
    SWAP_DBS,
)
from shardkv.engine.registry import Family
from shardkv.formats.key_transfer import (
    EFFECT_OVERHEAD,
    effects_size_of,
    pack_entry,
    pack_some,
    unpack_keys,
)
from shardkv.formats.rdb.dump import log_entry
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import format_int, parse_int_between
from shardkv.store.database import Database
from shardkv.store.journal import Journal
from shardkv.store.value import Entry

command: Final = Family("generic", "keyspace")
server_command: Final = Family("server", "keyspace")

_SAME: Final = b"ERR source and destination objects are the same"
_INT32: Final = 1 << 31
_LARGEST_DIRECT: Final = 1 << 16  # The bytes of a key that moves without a hold.


def _parse_db(call: Call, text: bytes, error: bytes = b"") -> int:
    return call.namespace.dbs.db_at(parse_int_between(text, -_INT32, _INT32 - 1, error))


@command(
    "MOVE key db",
    "Moves a key to another db, unless it exists there.",
    arity=3,
    flags=WRITE | FAST | TRIES_DIRECTLY,
    keys=key("RW access update"),
    dbs=destination_db(2),
)
def move(call: Call) -> None:
    name = call.args[0]
    context = call.context
    target = _parse_db(call, call.args[1])
    if target == call.db.index:
        raise ReplyError(_SAME)
    if call.may_block and not context.owns(target) and not context.peers.holding:
        call.unserved = not _move_directly(call, name, target)
        return
    movable = call.db.exists(name) and not context.invoke(target, EXISTS, target, name)
    moves = context.keyspace.moves
    if movable and (moves.wants(call.db.index) or (context.owns(target) and moves.wants(target))):
        moves.require_room(2 * (len(name) + EFFECT_OVERHEAD))
    entry = call.db.take(name, b"move_from") if movable else None
    if entry is None:
        call.reply.integer(0)
        return
    try:
        if context.owns(target) and not context.keyspace.journal.can_join(call.db.index, target):
            _require_room(context, target, len(pack_entry(entry)) + EFFECT_OVERHEAD)
        _deliver(context, target, entry, b"move_to")
    except ReplyError:
        call.db.place(name, entry, b"")
        call.logged = True
        raise
    call.log(b"DEL", [name])
    if context.owns(target) and moves.can_join(call.db.index, target):
        # In the snapshot, the target may still have a key of this name that was deleted since.
        moves.record(target, b"DEL", [name])
        moves.record(call.db.index, b"MOVE", [name, format_int(target)])
    else:
        moves.record(call.db.index, b"DEL", [name])
        if context.owns(target):
            log_entry(moves, target, entry)
    call.reply.integer(1)


def _move_directly(call: Call, name: bytes, target: int) -> bool:
    """Offer the key to another worker in one step. False if that takes a hold after all."""
    context, db = call.context, call.db
    if not _is_unobserved(context, db) or call.namespace.is_monitored:
        return False
    if db.footprint(name) + db.saved_on(name) > _LARGEST_DIRECT:
        return False
    entry = db.peek(name)
    placed: bool | None = False
    if entry is not None:
        moves = context.keyspace.moves
        if moves.wants(db.index):
            moves.require_room(len(name) + EFFECT_OVERHEAD)
        tenant: int = db.tenant
        offer = (target, tenant, name, pack_entry(entry))
        placed = context.invoke_directly(target, PLACE_IF_ABSENT, *offer)
        if placed is None:
            return False
        if placed:
            db.take(name, b"move_from")
            moves.record(db.index, b"DEL", [name])
    call.reply.integer(1 if placed else 0)
    return True


@PLACE_IF_ABSENT.implement
def _place_if_absent(
    context: ServerContext, index: int, tenant: int, name: bytes, packed_keys: bytes
) -> bool | None:
    """None declines. A hold then waits for whatever is in the way, or gives its error."""
    db = context.keyspace.by_index[index]
    if db is None or db.tenant != tenant or not _is_unobserved(context, db):
        return None
    budget = context.eviction.budget_of(index)
    if budget is not None and budget.is_full():
        return None
    if db.is_live(name):
        return False
    _place(context, index, packed_keys, b"move_to")
    return True


def _is_unobserved(context: ServerContext, db: Database) -> bool:
    """Whether a write now needs no log, feed or push, which only a hold keeps in step."""
    return not (
        context.keyspace.journal.enabled
        or db.observer.event_classes
        or db.observer.tracking
        or db.keeps_keys
        or context.mode & ~(LIMITED | RESTRICTED)
    )


@command(
    "COPY source destination [DB destination-db] [REPLACE]",
    "Copies a key, within its db or to another.",
    arity=-3,
    flags=WRITE | GROWS,
    keys=key("RO access") + key("OW update", at=2),
    dbs=destination_db_after(b"DB", 3),
)
def copy(call: Call) -> None:
    args = call.args
    context = call.context
    target: int = call.db.index
    replace = False
    at = 2
    while at < len(args):
        option = args[at].upper()
        if option == b"REPLACE":
            replace = True
        elif option == b"DB" and at + 1 < len(args):
            at += 1
            target = _parse_db(call, args[at])
        else:
            raise ReplyError(SYNTAX)
        at += 1
    if target == call.db.index and args[0] == args[1]:
        raise ReplyError(_SAME)
    source = call.db.entry(args[0], as_read=True)
    if source is None or (not replace and context.invoke(target, EXISTS, target, args[1])):
        call.reply.integer(0)
        return
    content = source.content
    if context.owns(target) and not isinstance(content, bytes):
        content = content.clone()
    entry = Entry(args[1], source.kind, content, source.deadline)
    if target == call.db.index:
        call.db.place(entry.key, entry, b"copy_to")
        call.log(
            b"COPY", args[:2] + ([b"REPLACE"] if replace else [])
        )  # Without the client's db number.
    else:
        _deliver(context, target, entry, b"copy_to")
        call.logged = True
    call.reply.integer(1)


@EXISTS.implement
def _exists(context: ServerContext, index: int, name: bytes) -> bool:
    return context.keyspace.database(index).is_live(name)


def _deliver(context: ServerContext, index: int, entry: Entry, event: bytes) -> None:
    """The effect has the whole value, since a db's history must not depend on another db."""
    if context.owns(index):
        context.keyspace.database(index).place(entry.key, entry, event)
        log_entry(context.keyspace.journal, index, entry)
    else:
        context.invoke(index, PLACE, index, pack_entry(entry), event)


@PLACE.implement
def _place(context: ServerContext, index: int, packed_keys: bytes, event: bytes) -> None:
    context.keyspace.execution.client_id = 0  # the last client here is not the writer
    if event == b"move_to":
        _require_room(context, index, len(packed_keys) + EFFECT_OVERHEAD)
    (entry,) = unpack_keys(packed_keys, context.keyspace.limits)
    _deliver(context, index, entry, event)
    if event == b"move_to":
        log_entry(context.keyspace.moves, index, entry)


@server_command(
    "SWAPDB index1 index2",
    "Exchanges the contents of two dbs.",
    arity=3,
    flags=WRITE | FAST,
    categories="dangerous",
    dbs=dbs_at(1, 2),
    in_tenant=OWN,
)
def swapdb(call: Call) -> None:
    context = call.context
    first = parse_int_between(call.args[0], -_INT32, _INT32 - 1, b"ERR invalid first DB index")
    second = _parse_db(call, call.args[1], b"ERR invalid second DB index")
    first = call.namespace.dbs.db_at(first)
    if first != second and not context.peers.swap_by_placement(call.command, first, second):
        context.invoke(first, SWAP_DBS, first, second)
    call.logged = True
    call.reply.ok()


@SWAP_DBS.implement
def _swap(context: ServerContext, first: int, second: int) -> None:
    keyspace = context.keyspace
    db = keyspace.database(first)
    if context.owns(second):
        other = keyspace.database(second)
        if keyspace.moves.can_join(first, second) and keyspace.journal.can_join(first, second):
            _require_room(context, first, EFFECT_OVERHEAD)
        else:
            _require_room(context, first, effects_size_of(other))
            _require_room(context, second, effects_size_of(db))
        db.swap_with(other)
        for journal in (keyspace.journal, keyspace.moves):
            if journal.can_join(first, second):
                journal.record_swap(first, second)
            else:
                journal.begin_group()
                _log_whole(journal, db)
                _log_whole(journal, other)
                journal.end_group()
        keyspace.journal.changes += 1
    else:
        _trade(context, db, second)


def _require_room(context: ServerContext, index: int, size: int) -> None:
    """Refuse beforehand, since what leaves an unlogged db cannot be taken back."""
    for journal in (context.keyspace.journal, context.keyspace.moves):
        if journal.logs(index):
            journal.require_room(size)


def _log_whole(journal: Journal, db: Database) -> None:
    if journal.wants(db.index):
        journal.record(db.index, b"FLUSHDB", [])
        for entry in db.entries():
            log_entry(journal, db.index, entry)


def _trade(context: ServerContext, db: Database, other: int) -> None:
    """Swap with another worker's db a parcel at a time, which is all that the supervisor holds."""
    arrivals: list[bytes] = []
    cursor = 0
    while cursor or not arrivals:
        packed_keys, cursor, size = context.invoke(other, PACK_DB, other, cursor)
        arrivals.append(packed_keys)
    arriving = sum([len(each) for each in arrivals]) + (size + 1) * EFFECT_OVERHEAD
    _require_room(context, db.index, arriving)
    context.invoke(other, CLEAR_DB, other, db.size(), effects_size_of(db))
    while True:
        packed_keys, cursor = pack_some(db, cursor)
        context.invoke(other, FILL_DB, other, packed_keys)
        if not cursor:
            break
    _clear(context, db.index, size, 0)
    while arrivals:
        _fill(context, db.index, arrivals.pop())


@PACK_DB.implement
def _pack(context: ServerContext, index: int, cursor: int) -> tuple[bytes, int, int]:
    db = context.keyspace.database(index)
    packed_keys, cursor = pack_some(db, cursor)
    return packed_keys, cursor, db.size()


@CLEAR_DB.implement
def _clear(context: ServerContext, index: int, room: int, effects_size: int) -> None:
    """`room` is the number of keys that will follow, and `effects_size` about their size."""
    keyspace = context.keyspace
    if effects_size:
        _require_room(context, index, effects_size)
    db = keyspace.database(index)
    for journal in (keyspace.journal, keyspace.moves):
        journal.record(index, b"FLUSHDB", [])
    keyspace.journal.changes += 1
    db.clear()
    db.reserve(room)


@FILL_DB.implement
def _fill(context: ServerContext, index: int, packed_keys: bytes) -> None:
    """Clearing the db has told the trackers, and has had the waiters look again afterwards."""
    db = context.keyspace.database(index)
    for entry in unpack_keys(packed_keys, context.keyspace.limits):
        db.load(entry)
        if len(db.watches.by_key):
            db.watches.spoil(entry.key)
        for journal in (context.keyspace.journal, context.keyspace.moves):
            log_entry(journal, index, entry)


def _check_flush_options(args: list[bytes]) -> None:
    if len(args) > 1 or (args and args[0].upper() not in (b"SYNC", b"ASYNC")):
        raise ReplyError(SYNTAX)


@server_command(
    "FLUSHDB [ASYNC | SYNC]",
    "Empties the selected db. Its memory is freed in the background either way.",
    arity=-1,
    flags=WRITE,
    categories="dangerous",
    in_tenant=OWN,
)
def flushdb(call: Call) -> None:
    _check_flush_options(call.args)
    call.db.flush()
    call.reply.ok()


@server_command(
    "FLUSHALL [ASYNC | SYNC]",
    "Empties every db of the tenant, or of the host.",
    arity=-1,
    flags=WRITE,
    categories="dangerous",
    dbs=ALL_DBS,
    in_tenant=OWN,
)
def flushall(call: Call) -> None:
    _check_flush_options(call.args)
    context = call.context
    namespace = call.namespace
    flushed: set[int] = set()
    # The other workers go first, so that a script which cannot reach them changes nothing.
    for index in namespace.dbs.all():
        if index not in flushed and not context.owns(index):
            flushed.update(context.invoke(index, FLUSH_OWNED, namespace.id))
    _flush_owned(context, namespace.id)
    if namespace.notifier.tracking:
        namespace.notifier.invalidate_all(EVERY_DB)
    if not context.keyspace.execution.loading:
        context.supervisor.flushed_all(namespace.id)
    call.logged = True
    call.reply.ok()


@FLUSH_OWNED.implement
def _flush_owned(context: ServerContext, tenant: int) -> list[int]:
    """A shard's log names each db, so that it means the same when shards are merged."""
    keyspace = context.keyspace
    namespace = context.namespaces.of(tenant)
    owned = [index for index in namespace.dbs.all() if context.owns(index)]
    namespace.notifier.tracked.flushing_all = True
    for index in owned:
        db = keyspace.database(index)
        if db.size():
            keyspace.journal.record(index, b"FLUSHDB", [])
        keyspace.moves.record(index, b"FLUSHDB", [])  # Or a reload would repeat earlier moves.
        db.flush()
    namespace.notifier.tracked.flushing_all = False
    return owned
