"""DUMP and RESTORE."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.engine.call import Call
from shardkv.engine.command import GROWS, OWN, READONLY, WRITE
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.formats.errors import FormatError
from shardkv.formats.rdb.dump import FooterError, dump_value, restore_value
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import INT64_MAX, format_int, parse_int
from shardkv.store.value import Entry

command: Final = Family("generic", "keyspace")
_UNSAID: Final = -1


@command(
    "DUMP key",
    "Returns a value in the form that RESTORE takes.",
    arity=2,
    flags=READONLY,
    keys=key("RO access"),
)
def dump(call: Call) -> None:
    entry = call.db.entry(call.args[0])
    call.reply.bulk_or_null(None if entry is None else dump_value(entry.kind, entry.content))


@final
class _RestoreOptions:
    def __init__(self, words: list[bytes]) -> None:
        self.replace = False
        self.absolute = False
        self.idle_seconds: i64 = _UNSAID
        self.frequency: i64 = _UNSAID
        at = 0
        while at < len(words):
            option = words[at].upper()
            at += 1
            if option == b"REPLACE":
                self.replace = True
            elif option == b"ABSTTL":
                self.absolute = True
            elif option == b"IDLETIME" and at < len(words) and self.frequency == _UNSAID:
                self.idle_seconds = parse_int(words[at])
                if self.idle_seconds < 0:
                    raise ReplyError(b"ERR Invalid IDLETIME value, must be >= 0")
                at += 1
            elif option == b"FREQ" and at < len(words) and self.idle_seconds == _UNSAID:
                self.frequency = parse_int(words[at])
                if self.frequency < 0 or self.frequency > 255:
                    raise ReplyError(b"ERR Invalid FREQ value, must be >= 0 and <= 255")
                at += 1
            else:
                raise ReplyError(SYNTAX)


@command(
    "RESTORE key ttl serialized-value [REPLACE] [ABSTTL] [IDLETIME seconds] [FREQ frequency]",
    "Makes a key from what DUMP returned, here or on Redis.",
    arity=-4,
    flags=WRITE | GROWS,
    keys=key("OW update"),
    categories="dangerous",
    in_tenant=OWN,
)
def restore(call: Call) -> None:
    db = call.db
    name = call.args[0]
    options = _RestoreOptions(call.args[3:])
    if not options.replace and db.exists(name):
        raise ReplyError(b"BUSYKEY Target key name already exists.")
    ttl = parse_int(call.args[1])
    if ttl < 0:
        raise ReplyError(b"ERR Invalid TTL value, must be >= 0")
    try:
        kind, content = restore_value(call.args[2], call.db.limits)
    except FooterError as error:
        raise ReplyError(b"ERR " + str(error).encode()) from None
    except FormatError:
        raise ReplyError(b"ERR Bad data format") from None
    relative = ttl > 0 and not options.absolute
    deadline = ttl + int(db.execution.now) if relative else ttl
    if deadline > INT64_MAX:
        raise ReplyError(b"ERR invalid expire time in 'restore' command")

    if deadline and db.execution.has_passed(deadline):
        if db.delete(name):
            call.log(b"DEL", [name])
    else:
        db.place(name, Entry(name, kind, content, deadline), b"restore")
        db.set_clock(name, _first_clock(call, options))
        if relative:
            call.log(b"RESTORE", [name, format_int(deadline)] + call.args[2:] + [b"ABSTTL"])
    call.reply.ok()


def _first_clock(call: Call, options: _RestoreOptions) -> i64:
    access = call.db.access
    if access.by_frequency and options.frequency != _UNSAID:
        return access.with_frequency(options.frequency)
    if not access.by_frequency and options.idle_seconds != _UNSAID:
        return access.idle_for(options.idle_seconds)
    return access.fresh()
