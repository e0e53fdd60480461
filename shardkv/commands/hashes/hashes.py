"""Hashes."""

from typing import Final

from mypy_extensions import i64

from shardkv.commands.common.sampling import check_repeated_size, draw, parse_draw
from shardkv.commands.common.scanning import ScanOptions, parse_cursor, reply_scan
from shardkv.engine.call import Call
from shardkv.engine.command import FAST, GROWS, READONLY, WRITE
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.protocol.errors import ReplyError, wrong_arity
from shardkv.protocol.long_double import add_long_doubles, check_finite
from shardkv.protocol.numbers import fits_int64, format_int, parse_int
from shardkv.protocol.reply import Reply
from shardkv.store.database import KEEP_DEADLINE
from shardkv.store.types.hash import find_hash, hash_or_new

command: Final = Family("hash", "hash")


def reply_values(reply: Reply, values: list[bytes | None]) -> None:
    reply.array(len(values))
    for value in values:
        reply.bulk_or_null(value)


def log_deadline(call: Call, deadline: i64, names: list[bytes]) -> None:
    if call.is_logging():
        head = [call.args[0], format_int(deadline), b"FIELDS", format_int(len(names))]
        call.log(b"HPEXPIREAT", head + names)


# Writing


@command(
    "HSET key field value [field value ...]",
    "Stores fields in a hash and counts the new ones.",
    arity=-4,
    flags=WRITE | GROWS | FAST,
    keys=key("RW update"),
)
def hset(call: Call) -> None:
    call.reply.integer(_store_pairs(call))


@command(
    "HMSET key field value [field value ...]",
    "Stores fields in a hash and answers OK.",
    arity=-4,
    flags=WRITE | GROWS | FAST,
    keys=key("RW update"),
)
def hmset(call: Call) -> None:
    _store_pairs(call)
    call.reply.ok()


def _store_pairs(call: Call) -> i64:
    args = call.args
    words: i64 = len(args)
    if words & 1 == 0:
        raise wrong_arity(call.command.name)
    fields = hash_or_new(call.db, args[0])
    added = fields.put_all(args, 1)
    call.db.changed(args[0], fields, b"hset", words >> 1)
    return added


@command(
    "HSETNX key field value",
    "Stores a field unless the hash has it.",
    arity=4,
    flags=WRITE | GROWS | FAST,
    keys=key("RW insert"),
)
def hsetnx(call: Call) -> None:
    name, field, value = call.args
    fields = hash_or_new(call.db, name)
    added = not fields.has(field)
    if added:
        fields.put(field, value)
        call.db.changed(name, fields, b"hset")
    call.reply.integer(int(added))


@command(
    "HDEL key field [field ...]",
    "Removes fields from a hash.",
    arity=-3,
    flags=WRITE | FAST,
    keys=key("RW delete"),
)
def hdel(call: Call) -> None:
    fields = hash_or_new(call.db, call.args[0])
    removed = fields.remove_all(call.args[1:])
    if removed:
        call.db.changed(call.args[0], fields, b"hdel", removed)
    call.reply.integer(removed)


@command(
    "HINCRBY key field increment",
    "Adds an integer to a field, which starts at 0.",
    arity=4,
    flags=WRITE | GROWS | FAST,
    keys=key("RW access update"),
)
def hincrby(call: Call) -> None:
    name, field, increment = call.args
    total = parse_int(increment)
    fields = hash_or_new(call.db, name)
    current = fields.get(field)
    if current is not None:
        total += parse_int(current, b"ERR hash value is not an integer")
    if not fits_int64(total):
        raise ReplyError(b"ERR increment or decrement would overflow")
    fields.put(field, format_int(total), KEEP_DEADLINE)
    call.db.changed(name, fields, b"hincrby")
    call.reply.integer(total)


@command(
    "HINCRBYFLOAT key field increment",
    "Adds a decimal number to a field, which starts at 0.",
    arity=4,
    flags=WRITE | GROWS | FAST,
    keys=key("RW access update"),
)
def hincrbyfloat(call: Call) -> None:
    name, field, increment = call.args
    check_finite(increment)
    fields = hash_or_new(call.db, name)
    current = fields.get(field)
    if current is None:
        current = b"0"
    total = add_long_doubles(current, increment, b"ERR hash value is not a float")
    deadline = fields.field_deadline(field)
    fields.put(field, total, deadline)
    call.db.changed(name, fields, b"hincrbyfloat")
    call.log(b"HSET", [name, field, total])
    if deadline:
        log_deadline(call, deadline, [field])
    call.reply.bulk(total)


# Reading


@command(
    "HGET key field",
    "Returns a field's value.",
    arity=3,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def hget(call: Call) -> None:
    call.reply.bulk_or_null(hash_or_new(call.db, call.args[0]).get(call.args[1]))


@command(
    "HMGET key field [field ...]",
    "Returns the values of several fields.",
    arity=-3,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def hmget(call: Call) -> None:
    reply_values(call.reply, hash_or_new(call.db, call.args[0]).get_all(call.args[1:]))


@command(
    "HEXISTS key field",
    "Says whether a hash has a field.",
    arity=3,
    flags=READONLY | FAST,
    keys=key("RO"),
)
def hexists(call: Call) -> None:
    call.reply.integer(int(hash_or_new(call.db, call.args[0]).has(call.args[1])))


@command(
    "HSTRLEN key field",
    "Returns the length of a field's value.",
    arity=3,
    flags=READONLY | FAST,
    keys=key("RO"),
)
def hstrlen(call: Call) -> None:
    call.reply.integer(len(hash_or_new(call.db, call.args[0]).get(call.args[1]) or b""))


@command("HLEN key", "Counts a hash's fields.", arity=2, flags=READONLY | FAST, keys=key("RO"))
def hlen(call: Call) -> None:
    call.reply.integer(hash_or_new(call.db, call.args[0]).size())


@command(
    "HGETALL key",
    "Returns a hash's fields with their values.",
    arity=2,
    flags=READONLY,
    keys=key("RO access"),
)
def hgetall(call: Call) -> None:
    fields = hash_or_new(call.db, call.args[0])
    call.reply.map(fields.size())
    fields.reply_all(call.reply, with_fields=True, with_values=True)


@command("HKEYS key", "Returns a hash's fields.", arity=2, flags=READONLY, keys=key("RO access"))
def hkeys(call: Call) -> None:
    fields = hash_or_new(call.db, call.args[0])
    call.reply.array(fields.size())
    fields.reply_all(call.reply, with_fields=True, with_values=False)


@command("HVALS key", "Returns a hash's values.", arity=2, flags=READONLY, keys=key("RO access"))
def hvals(call: Call) -> None:
    fields = hash_or_new(call.db, call.args[0])
    call.reply.array(fields.size())
    fields.reply_all(call.reply, with_fields=False, with_values=True)


@command(
    "HRANDFIELD key [count [WITHVALUES]]",
    "Picks fields by chance; a negative count allows repeats.",
    arity=-2,
    flags=READONLY,
    keys=key("RO access"),
)
def hrandfield(call: Call) -> None:
    reply = call.reply
    if len(call.args) == 1:
        fields = find_hash(call.db, call.args[0])
        reply.bulk_or_null(None if fields is None else fields.random_field())
        return
    count, with_values = parse_draw(call.args, b"WITHVALUES")
    fields = find_hash(call.db, call.args[0])
    if fields is None:
        reply.array(0)
        return
    names = draw(count, fields.size(), fields.random_field, fields.fields)
    if not with_values:
        reply.bulk_array(names)
        return
    values = [value or b"" for value in fields.get_all(names)]
    if count < 0:
        check_repeated_size(values)
    reply.array(len(names) if reply.resp3 else len(names) * 2)
    for at in range(len(names)):
        if reply.resp3:
            reply.array(2)
        reply.bulk(names[at])
        reply.bulk(values[at])


@command(
    "HSCAN key cursor [MATCH pattern] [COUNT count] [NOVALUES]",
    "Goes through a hash, a few fields a call.",
    arity=-3,
    flags=READONLY,
    keys=key("RO access"),
)
def hscan(call: Call) -> None:
    cursor = parse_cursor(call.args[1])
    fields = find_hash(call.db, call.args[0])
    if fields is None:
        reply_scan(call.reply, 0, [])
        return
    options = ScanOptions(call.args[2:], b"NOVALUES")
    pairs: list[bytes] = []
    cursor = fields.scan(cursor, options.count, pairs)
    items: list[bytes] = []
    for at in range(0, len(pairs), 2):
        if options.accepts(pairs[at]):
            items.append(pairs[at])
            if not options.names_only:
                items.append(pairs[at + 1])
    reply_scan(call.reply, cursor, items)
