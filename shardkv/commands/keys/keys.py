"""Commands for keys of any type."""

from typing import Final

from mypy_extensions import i64

from shardkv.commands.common.scanning import ScanOptions, parse_cursor, reply_scan
from shardkv.engine.call import Call
from shardkv.engine.command import FAST, OWN, READONLY, WRITE
from shardkv.engine.keyspec import key, key_range
from shardkv.engine.registry import Family
from shardkv.protocol.errors import NO_SUCH_KEY, ReplyError
from shardkv.store.observers import GENERIC
from shardkv.store.scan import matching_keys, random_key, scan_keys
from shardkv.store.value import KIND_NAMES, MISSING

command: Final = Family("generic", "keyspace")


@command("DEL key [key ...]", "Deletes keys.", arity=-2, flags=WRITE, keys=key_range("RM delete"))
def del_(call: Call) -> None:
    deleted: i64 = 0
    for name in call.args:
        if call.db.delete(name):
            deleted += 1
    call.reply.integer(deleted)


@command(
    "UNLINK key [key ...]",
    "Deletes keys. As with DEL, a large value is freed in the background.",
    arity=-2,
    flags=WRITE | FAST,
    keys=key_range("RM delete"),
)
def unlink(call: Call) -> None:
    del_(call)


@command(
    "EXISTS key [key ...]",
    "Counts the keys that exist.",
    arity=-2,
    flags=READONLY | FAST,
    keys=key_range("RO"),
)
def exists(call: Call) -> None:
    found: i64 = 0
    for name in call.args:
        if call.db.exists(name):
            found += 1
    call.reply.integer(found)


@command(
    "TOUCH key [key ...]",
    "Marks keys as just used, and counts those that exist.",
    arity=-2,
    flags=READONLY | FAST,
    keys=key_range("RO"),
)
def touch(call: Call) -> None:
    found: i64 = 0
    for name in call.args:
        if call.db.touch(name):
            found += 1
    call.reply.integer(found)


@command("TYPE key", "Names a key's type.", arity=2, flags=READONLY | FAST, keys=key("RO"))
def type_(call: Call) -> None:
    kind = call.db.kind(call.args[0])
    call.reply.simple(b"none" if kind == MISSING else KIND_NAMES[kind])


@command(
    "RENAME key newkey",
    "Renames a key, replacing whatever had the new name.",
    arity=3,
    flags=WRITE,
    keys=key("RW access delete") + key("OW update", 2),
)
def rename(call: Call) -> None:
    _rename(call, True)
    call.reply.ok()


@command(
    "RENAMENX key newkey",
    "Renames a key unless the new name is taken.",
    arity=3,
    flags=WRITE | FAST,
    keys=key("RW access delete") + key("OW insert", 2),
)
def renamenx(call: Call) -> None:
    call.reply.integer(1 if _rename(call, False) else 0)


def _rename(call: Call, replace: bool) -> bool:
    source, target = call.args
    db = call.db
    clock = db.clock(source)
    if clock == MISSING:
        raise ReplyError(NO_SUCH_KEY)
    if source == target or (not replace and db.exists(target)):
        return False
    entry = db.take(source, b"")
    assert entry is not None
    db.announce_replacement(target, entry.kind)
    db.delete(target, b"")
    db.place(target, entry, b"")  # Its `new` event must come before the two rename events.
    db.notify(GENERIC, b"rename_from", source)
    db.notify(GENERIC, b"rename_to", target)
    db.set_clock(target, db.access.touched(clock) if db.execution.touching else clock)
    return True


@command(
    "KEYS pattern",
    "Lists every key that matches a glob.",
    arity=2,
    flags=READONLY,
    categories="dangerous",
    in_tenant=OWN,
)
def keys(call: Call) -> None:
    call.reply.bulk_array(matching_keys(call.db, call.args[0]))


@command(
    "SCAN cursor [MATCH pattern] [COUNT count] [TYPE type]",
    "Lists the keys a few at a time.",
    arity=-2,
    flags=READONLY,
    in_tenant=OWN,
)
def scan(call: Call) -> None:
    cursor = parse_cursor(call.args[0])
    options = ScanOptions(call.args[1:], b"TYPE")
    kind: i64 | None = None
    if options.type_name is not None:
        kind = KIND_NAMES.index(options.type_name) if options.type_name in KIND_NAMES else MISSING
    found: list[bytes] = []
    cursor = scan_keys(call.db, cursor, options.count, found, kind)
    if options.pattern is not None:
        found = [name for name in found if options.accepts(name)]
    reply_scan(call.reply, cursor, found)


@command("RANDOMKEY", "Returns a key chosen by chance.", arity=1, flags=READONLY, in_tenant=OWN)
def randomkey(call: Call) -> None:
    call.reply.bulk_or_null(random_key(call.db))


@command("DBSIZE", "Counts the keys in the db.", arity=1, flags=READONLY | FAST, in_tenant=OWN)
def dbsize(call: Call) -> None:
    call.reply.integer(call.db.size())
