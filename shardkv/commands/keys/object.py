"""OBJECT and MEMORY USAGE. They do not update a key's access clock."""

from typing import Final

from shardkv.engine.access.confinement import user_of
from shardkv.engine.call import Call
from shardkv.engine.command import READONLY
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import as_int, parse_int
from shardkv.store.database import Database
from shardkv.store.types.unpack import as_collection
from shardkv.store.value import MISSING, STRING, Entry

command: Final = Family("generic", "keyspace")
server_command: Final = Family("server")

_KEY: Final = key("RO", 2)
_LONGEST_EMBEDDED: Final = 44
_POLICY_NOTE: Final = (
    b" Please note that when switching between policies at runtime LRU and LFU data will take"
    b" some time to adjust."
)


@command(
    "OBJECT|ENCODING key",
    "Gives Redis's name for the nearest thing to how a value is stored.",
    arity=3,
    flags=READONLY,
    keys=_KEY,
)
def object_encoding(call: Call) -> None:
    entry = call.db.entry(call.args[1], False)
    call.reply.bulk_or_null(None if entry is None else encoding_of(call.db, entry))


def encoding_of(db: Database, entry: Entry) -> bytes:
    if db.is_edited_string(entry.key):
        return b"raw"
    if entry.kind == STRING and isinstance(entry.content, bytes):
        return _string_encoding(entry.content)
    return as_collection(entry.kind, entry.content).encoding()


def _string_encoding(data: bytes) -> bytes:
    if as_int(data) is not None:
        return b"int"
    return b"embstr" if len(data) <= _LONGEST_EMBEDDED else b"raw"


@command(
    "OBJECT|FREQ key",
    "Returns a key's logarithmic count of uses, under an LFU policy.",
    arity=3,
    flags=READONLY,
    keys=_KEY,
)
def object_freq(call: Call) -> None:
    clock = call.db.clock(call.args[1])
    if clock == MISSING:
        call.reply.null()
    elif call.db.access.by_frequency:
        call.reply.integer(call.db.access.frequency(clock))
    else:
        raise ReplyError(
            b"ERR An LFU maxmemory policy is not selected, access frequency not tracked."
            + _POLICY_NOTE
        )


@command(
    "OBJECT|IDLETIME key",
    "Returns the seconds since a key was last used.",
    arity=3,
    flags=READONLY,
    keys=_KEY,
)
def object_idletime(call: Call) -> None:
    clock = call.db.clock(call.args[1])
    if clock == MISSING:
        call.reply.null()
    elif call.db.access.by_frequency:
        raise ReplyError(
            b"ERR An LFU maxmemory policy is selected, idle time not tracked." + _POLICY_NOTE
        )
    else:
        call.reply.integer(call.db.access.idle_seconds(clock))


@command(
    "OBJECT|REFCOUNT key",
    "Returns 1 for a key that exists, since no two keys share a value.",
    arity=3,
    flags=READONLY,
    keys=_KEY,
)
def object_refcount(call: Call) -> None:
    if call.db.exists(call.args[1]):
        call.reply.integer(1)
    else:
        call.reply.null()


@server_command(
    "MEMORY|USAGE key [SAMPLES count]",
    "Returns the bytes that a key and its value take. Every element counts, whatever SAMPLES says.",
    arity=-3,
    flags=READONLY,
    keys=_KEY,
)
def memory_usage(call: Call) -> None:
    args = call.args
    for at in range(2, len(args), 2):
        if args[at].upper() != b"SAMPLES" or at + 1 == len(args) or parse_int(args[at + 1]) < 0:
            raise ReplyError(SYNTAX)
    footprint = call.db.footprint(args[1])
    user = user_of(call)
    if footprint == MISSING:
        call.reply.null()
    elif user is not None and user.reads_every_key:
        call.reply.integer(footprint)
    else:
        # A compressed size tells of the other values that the db's dictionary was trained on.
        call.reply.integer(footprint + call.db.saved_on(args[1]))
