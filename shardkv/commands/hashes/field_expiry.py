"""Deadlines on the fields of a hash."""

from typing import Final

from mypy_extensions import i64

from shardkv.commands.hashes.field_arguments import (
    FieldOptions,
    parse_expiry_options,
    parse_field_deadline,
    parse_fields,
)
from shardkv.commands.hashes.hashes import command, log_deadline, reply_values
from shardkv.commands.keys.expiry import TIMES
from shardkv.engine.call import Call
from shardkv.engine.command import FAST, GROWS, READONLY, WRITE
from shardkv.engine.keyspec import key
from shardkv.protocol.numbers import format_int
from shardkv.protocol.reply import Reply
from shardkv.store.database import KEEP_DEADLINE
from shardkv.store.types.hash import Hash, hash_or_new
from shardkv.store.value import HASH, NO_DEADLINE, due_at

# The codes that a reply has for each field.
_NO_FIELD: Final = -2
_UNTIMED: Final = -1
_REFUSED: Final = 0
_CHANGED: Final = 1
_DELETED: Final = 2

_FIELDS: Final = " FIELDS numfields field [field ...]"
_CONDITION_AND_FIELDS: Final = " [NX | XX | GT | LT]" + _FIELDS


@command(
    "HEXPIRE key seconds" + _CONDITION_AND_FIELDS,
    "Gives fields so many seconds to live.",
    arity=-6,
    flags=WRITE | GROWS | FAST,
    keys=key("RW update"),
)
def hexpire(call: Call) -> None:
    _expire(call, 1000, relative=True)


@command(
    "HPEXPIRE key milliseconds" + _CONDITION_AND_FIELDS,
    "Gives fields so many milliseconds to live.",
    arity=-6,
    flags=WRITE | GROWS | FAST,
    keys=key("RW update"),
)
def hpexpire(call: Call) -> None:
    _expire(call, 1, relative=True)


@command(
    "HEXPIREAT key unix-time-seconds" + _CONDITION_AND_FIELDS,
    "Makes fields expire at a Unix time in seconds.",
    arity=-6,
    flags=WRITE | GROWS | FAST,
    keys=key("RW update"),
)
def hexpireat(call: Call) -> None:
    _expire(call, 1000, relative=False)


@command(
    "HPEXPIREAT key unix-time-milliseconds" + _CONDITION_AND_FIELDS,
    "Makes fields expire at a Unix time in milliseconds.",
    arity=-6,
    flags=WRITE | GROWS | FAST,
    keys=key("RW update"),
)
def hpexpireat(call: Call) -> None:
    _expire(call, 1, relative=False)


@command(
    "HTTL key" + _FIELDS,
    "Returns the seconds that fields have left.",
    arity=-5,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def httl(call: Call) -> None:
    _report_deadlines(call, 1000, since=call.db.execution.now)


@command(
    "HPTTL key" + _FIELDS,
    "Returns the milliseconds that fields have left.",
    arity=-5,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def hpttl(call: Call) -> None:
    _report_deadlines(call, 1, since=call.db.execution.now)


@command(
    "HEXPIRETIME key" + _FIELDS,
    "Returns fields' deadlines as Unix times in seconds.",
    arity=-5,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def hexpiretime(call: Call) -> None:
    _report_deadlines(call, 1000, since=0)


@command(
    "HPEXPIRETIME key" + _FIELDS,
    "Returns fields' deadlines as Unix times in milliseconds.",
    arity=-5,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def hpexpiretime(call: Call) -> None:
    _report_deadlines(call, 1, since=0)


@command(
    "HPERSIST key" + _FIELDS,
    "Takes fields' deadlines away.",
    arity=-5,
    flags=WRITE | FAST,
    keys=key("RW update"),
)
def hpersist(call: Call) -> None:
    fields = hash_or_new(call.db, call.args[0])
    _reply_outcomes(call.reply, _persist(call, fields, parse_fields(call.args, 1)))


@command(
    "HGETDEL key" + _FIELDS,
    "Returns the values of fields and removes them.",
    arity=-5,
    flags=WRITE | FAST,
    keys=key("RW access delete"),
)
def hgetdel(call: Call) -> None:
    fields = hash_or_new(call.db, call.args[0])
    _take(call, fields, parse_fields(call.args, 1))


@command(
    f"HGETEX key [{TIMES} | PERSIST]" + _FIELDS,
    "Returns the values of fields and changes their deadlines.",
    arity=-5,
    flags=WRITE | FAST,
    keys=key("RW access update"),
)
def hgetex(call: Call) -> None:
    fields = hash_or_new(call.db, call.args[0])
    options = FieldOptions(call, setting=False)
    names = options.items
    if options.deadline and call.db.execution.has_passed(options.deadline):
        _take(call, fields, names)
        return
    reply_values(call.reply, fields.get_all(names))
    if options.deadline:
        _set_deadlines(call, fields, names, options.deadline, b"")
    elif options.timing:
        _persist(call, fields, names)


@command(
    f"HSETEX key [NX | XX] [FNX | FXX] [{TIMES} | KEEPTTL]"
    " FIELDS numfields field value [field value ...]",
    "Stores fields together with a deadline.",
    arity=-6,
    flags=WRITE | GROWS | FAST,
    keys=key("RW update"),
)
def hsetex(call: Call) -> None:
    name = call.args[0]
    options = FieldOptions(call, setting=True)
    fields = hash_or_new(call.db, name)
    if not _may_set(options, fields):
        call.reply.integer(0)
        return
    deadline = i64(KEEP_DEADLINE) if options.timing == b"KEEPTTL" else options.deadline
    fields.put_all(options.items, 0, deadline)
    call.db.changed(name, fields, b"hset", len(options.items) >> 1)
    if options.deadline and call.db.execution.has_passed(deadline):
        _delete(call, fields, options.items[::2])
    else:
        if options.deadline:
            call.db.notify(1 << HASH, b"hexpire", name)
        if call.is_logging():
            _log_set(call, fields, options.items, deadline)
    call.reply.integer(1)


def _log_set(call: Call, fields: Hash, pairs: list[bytes], deadline: i64) -> None:
    name = call.args[0]
    count = format_int(len(pairs) >> 1)
    if deadline > NO_DEADLINE:
        call.log(b"HSETEX", [name, b"PXAT", format_int(deadline), b"FIELDS", count] + pairs)
    elif deadline == KEEP_DEADLINE and fields.has_deadlines():
        call.log(b"HSETEX", [name, b"KEEPTTL", b"FIELDS", count] + pairs)
    else:
        call.log(b"HSET", [name] + pairs)


def _may_set(options: FieldOptions, fields: Hash) -> bool:
    if len(options.key_condition) and (fields.size() > 0) != (options.key_condition == b"XX"):
        return False
    if len(options.condition) == 0:
        return True
    wanted = options.condition == b"FXX"
    return all((value is not None) == wanted for value in fields.get_all(options.items[::2]))


def _expire(call: Call, unit: int, relative: bool) -> None:
    args = call.args
    fields = hash_or_new(call.db, args[0])
    deadline = parse_field_deadline(call, args[1], unit, relative)
    names, condition = parse_expiry_options(args)
    _reply_outcomes(call.reply, _set_deadlines(call, fields, names, deadline, condition))


def _set_deadlines(
    call: Call, fields: Hash, names: list[bytes], deadline: i64, condition: bytes
) -> list[int]:
    passed = call.db.execution.has_passed(deadline)
    outcomes: list[int] = []
    chosen: list[bytes] = []
    doomed: set[bytes] | None = set() if passed else None
    for name in names:
        if not fields.has(name) or (doomed is not None and name in doomed):
            outcomes.append(_NO_FIELD)
        elif len(condition) and not _allows(condition, fields.field_deadline(name), deadline):
            outcomes.append(_REFUSED)
        else:
            chosen.append(name)
            outcomes.append(_DELETED if passed else _CHANGED)
            if doomed is None:
                fields.set_field_deadline(name, deadline)
            else:
                doomed.add(name)
    if passed:
        _delete(call, fields, chosen)
    elif chosen:
        call.db.changed(call.args[0], fields, b"hexpire", len(chosen))
        log_deadline(call, deadline, chosen)
    return outcomes


def _allows(condition: bytes, current: i64, deadline: i64) -> bool:
    if condition == b"NX":
        return current == NO_DEADLINE
    if condition == b"XX":
        return current != NO_DEADLINE
    if condition == b"GT":
        return deadline > due_at(current)
    return condition != b"LT" or deadline < due_at(current)


def _persist(call: Call, fields: Hash, names: list[bytes]) -> list[int]:
    outcomes: list[int] = []
    freed: list[bytes] = []
    for name in names:
        if fields.field_deadline(name):
            fields.set_field_deadline(name, NO_DEADLINE)
            freed.append(name)
            outcomes.append(_CHANGED)
        else:
            outcomes.append(_UNTIMED if fields.has(name) else _NO_FIELD)
    if freed:
        call.db.changed(call.args[0], fields, b"hpersist")
        call.log(b"HPERSIST", [call.args[0], b"FIELDS", format_int(len(freed))] + freed)
    return outcomes


def _take(call: Call, fields: Hash, names: list[bytes]) -> None:
    """Reply with the fields' values, and delete them. A repeated field is null the second time."""
    values = fields.get_all(names)
    taken: dict[bytes, None] = {}
    for at in range(len(names)):
        if names[at] in taken:
            values[at] = None
        elif values[at] is not None:
            taken[names[at]] = None
    _delete(call, fields, list(taken))
    reply_values(call.reply, values)


def _delete(call: Call, fields: Hash, names: list[bytes]) -> None:
    removed = fields.remove_all(names)
    if removed:
        call.db.changed(call.args[0], fields, b"hdel", removed)
        call.log(b"HDEL", [call.args[0]] + names)


def _report_deadlines(call: Call, unit: i64, since: i64) -> None:
    fields = hash_or_new(call.db, call.args[0])
    names = parse_fields(call.args, 1)
    call.reply.array(len(names))
    for name in names:
        deadline = fields.field_deadline(name)
        if deadline:
            call.reply.integer((deadline - since + unit - 1) // unit)
        else:
            call.reply.integer(_UNTIMED if fields.has(name) else _NO_FIELD)


def _reply_outcomes(reply: Reply, outcomes: list[int]) -> None:
    reply.array(len(outcomes))
    for outcome in outcomes:
        reply.integer(outcome)
