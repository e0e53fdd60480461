"""DEBUG, as far as it can do what Redis's does."""

import time

from shardkv.commands.keys.object import encoding_of
from shardkv.engine.argspec import SELECTED_DB
from shardkv.engine.call import Call
from shardkv.engine.client import is_local
from shardkv.engine.command import ADMIN, ANY_TIME, NO_SCRIPT, REFUSED
from shardkv.engine.registry import Family
from shardkv.engine.shared_state import CONDITIONS
from shardkv.formats.rdb.dump import dump_value
from shardkv.protocol.errors import NO_SUCH_KEY, ReplyError, misused_subcommand
from shardkv.protocol.numbers import parse_float, parse_int
from shardkv.store.database import Database

command = Family("server")

_LONGEST_SLEEP = 86400  # seconds
_DUMP_FRAME = 11  # DUMP adds a type, a version and a checksum to the value.
_NOT_ALLOWED = (
    b'ERR DEBUG command not allowed. If the enable-debug-command option is set to "local", you can'
    b" run it from a local connection, otherwise you need to set this option in the configuration"
    b" file, and then restart the server."
)
_HELP = [
    b"DEBUG <subcommand> [<arg> [value] [opt] ...]. Subcommands are:",
    b"OBJECT key",
    b"    Gives a value's encoding, its size in a snapshot, and its idle time.",
    b"SLEEP seconds",
    b"    Stalls the worker of the selected db.",
    b"SET-ACTIVE-EXPIRE <0 | 1>",
    b"    With 0, a key that is due stays until a command looks at it.",
    b"HELP",
    b"    Lists the subcommands.",
]


@command(
    "DEBUG <OBJECT key | SLEEP seconds | SET-ACTIVE-EXPIRE on | HELP>",
    "Describes a value, stalls a worker, or stops the expiry cycle.",
    arity=-2,
    flags=ADMIN | NO_SCRIPT | ANY_TIME,
    dbs=SELECTED_DB,
    in_tenant=REFUSED,
)
def debug(call: Call) -> None:
    allowed = call.context.shared.settings.enable_debug_command
    if allowed == "no" or (allowed == "local" and not is_local(call.client.address)):
        raise ReplyError(_NOT_ALLOWED)
    match [call.args[0].lower(), *call.args[1:]]:
        case [b"object", key]:
            call.reply.simple(_describe(call.db, key))
        case [b"sleep", text]:
            seconds = parse_float(text)
            if not 0 <= seconds <= _LONGEST_SLEEP:
                raise ReplyError(b"ERR The sleep must last from 0 to %d seconds" % _LONGEST_SLEEP)
            time.sleep(seconds)
            call.reply.ok()
        case [b"set-active-expire", on]:
            call.context.supervisor.share(
                CONDITIONS, b"lazy expiry only", None if parse_int(on) else True
            )
            call.reply.ok()
        case [b"help"]:
            call.reply.array(len(_HELP))
            for line in _HELP:
                call.reply.simple(line)
        case _:
            raise misused_subcommand(b"DEBUG", call.args[0])


def _describe(db: Database, key: bytes) -> bytes:
    """The reply of DEBUG OBJECT. Tools parse it, so it has Redis's fields, even the address."""
    entry = db.entry(key, False)
    if entry is None:
        raise ReplyError(NO_SUCH_KEY)
    size = len(dump_value(entry.kind, entry.content)) - _DUMP_FRAME
    clock = db.clock(key)
    idle = 0 if db.access.by_frequency else db.access.idle_seconds(clock)
    line = b"Value at:0x0 refcount:1 encoding:%b serializedlength:%d lru:%d lru_seconds_idle:%d"
    return line % (encoding_of(db, entry), size, clock, idle)
