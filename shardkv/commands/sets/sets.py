"""Sets."""

from typing import Final

from shardkv.commands.common.sampling import draw, parse_count
from shardkv.commands.common.scanning import ScanOptions, parse_cursor, reply_scan
from shardkv.engine.call import Call
from shardkv.engine.command import FAST, GROWS, READONLY, WRITE
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.protocol.errors import NOT_POSITIVE, SYNTAX, ReplyError
from shardkv.protocol.numbers import INT64_MAX, parse_int_between
from shardkv.protocol.reply import Reply
from shardkv.store.types.set.set import Set, find_set, set_or_new

command: Final = Family("set", "set")


def reply_members(reply: Reply, members: list[bytes]) -> None:
    reply.set(len(members))
    reply.bulks(members)


# Writing


@command(
    "SADD key member [member ...]",
    "Adds members to a set and counts the new ones.",
    arity=-3,
    flags=WRITE | GROWS | FAST,
    keys=key("RW insert"),
)
def sadd(call: Call) -> None:
    members = set_or_new(call.db, call.args[0])
    added = members.add_all(call.args, 1)
    if added:
        call.db.changed(call.args[0], members, b"sadd", added)
    call.reply.integer(added)


@command(
    "SREM key member [member ...]",
    "Removes members from a set.",
    arity=-3,
    flags=WRITE | FAST,
    keys=key("RW delete"),
)
def srem(call: Call) -> None:
    members = set_or_new(call.db, call.args[0])
    removed = members.remove_all(call.args, 1)
    if removed:
        call.db.changed(call.args[0], members, b"srem", removed)
    call.reply.integer(removed)


@command(
    "SMOVE source destination member",
    "Moves a member from one set to another.",
    arity=4,
    flags=WRITE | FAST,
    keys=key("RW access delete") + key("RW insert", 2),
)
def smove(call: Call) -> None:
    source_name, target_name, member = call.args
    source = find_set(call.db, source_name)
    if source is None:
        call.reply.integer(0)
        return
    target = set_or_new(call.db, target_name)
    found = source.has(member)
    if found and source_name != target_name:
        source.remove(member)
        call.db.changed(source_name, source, b"srem")
        if target.add(member):
            call.db.changed(target_name, target, b"sadd")
    call.reply.integer(int(found))


@command(
    "SPOP key [count]",
    "Removes members chosen by chance and returns them.",
    arity=-2,
    flags=WRITE | FAST,
    keys=key("RW access delete"),
)
def spop(call: Call) -> None:
    if len(call.args) > 2:
        raise ReplyError(SYNTAX)
    if len(call.args) == 2:
        _pop_several(call, parse_int_between(call.args[1], 0, INT64_MAX, NOT_POSITIVE))
        return
    name = call.args[0]
    members = find_set(call.db, name)
    if members is None:
        call.reply.null()
        return
    member = members.random_member()
    members.remove(member)
    call.db.changed(name, members, b"spop")
    call.log(b"SREM", [name, member])
    call.reply.bulk(member)


def _pop_several(call: Call, count: int) -> None:
    name = call.args[0]
    members = set_or_new(call.db, name)
    popped = draw(count, members.size(), members.random_member, members.members)
    if popped and len(popped) == members.size():
        call.db.changed(name, Set(call.db.limits), b"spop", len(popped))
        call.log(b"DEL", [name])
    elif popped:
        members.remove_all(popped)
        call.db.changed(name, members, b"spop", len(popped))
        call.log(b"SREM", [name] + popped)
    reply_members(call.reply, popped)


# Reading


@command("SCARD key", "Counts a set's members.", arity=2, flags=READONLY | FAST, keys=key("RO"))
def scard(call: Call) -> None:
    call.reply.integer(set_or_new(call.db, call.args[0]).size())


@command(
    "SISMEMBER key member",
    "Says whether a set has a member.",
    arity=3,
    flags=READONLY | FAST,
    keys=key("RO"),
)
def sismember(call: Call) -> None:
    call.reply.integer(int(set_or_new(call.db, call.args[0]).has(call.args[1])))


@command(
    "SMISMEMBER key member [member ...]",
    "Says which of several members a set has.",
    arity=-3,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def smismember(call: Call) -> None:
    members = set_or_new(call.db, call.args[0])
    call.reply.array(len(call.args) - 1)
    for member in call.args[1:]:
        call.reply.integer(int(members.has(member)))


@command("SMEMBERS key", "Returns a set's members.", arity=2, flags=READONLY, keys=key("RO access"))
def smembers(call: Call) -> None:
    reply_members(call.reply, set_or_new(call.db, call.args[0]).members())


@command(
    "SRANDMEMBER key [count]",
    "Picks members by chance; a negative count allows repeats.",
    arity=-2,
    flags=READONLY,
    keys=key("RO access"),
)
def srandmember(call: Call) -> None:
    if len(call.args) > 2:
        raise ReplyError(SYNTAX)
    if len(call.args) == 1:
        members = find_set(call.db, call.args[0])
        call.reply.bulk_or_null(None if members is None else members.random_member())
        return
    count = parse_count(call.args[1])
    members = find_set(call.db, call.args[0])
    if members is None:
        call.reply.array(0)
    else:
        call.reply.bulk_array(draw(count, members.size(), members.random_member, members.members))


@command(
    "SSCAN key cursor [MATCH pattern] [COUNT count]",
    "Goes through a set, a few members a call.",
    arity=-3,
    flags=READONLY,
    keys=key("RO access"),
)
def sscan(call: Call) -> None:
    cursor = parse_cursor(call.args[1])
    members = find_set(call.db, call.args[0])
    if members is None:
        reply_scan(call.reply, 0, [])
        return
    options = ScanOptions(call.args[2:])
    found: list[bytes] = []
    cursor = members.scan(cursor, options.count, found)
    reply_scan(call.reply, cursor, [member for member in found if options.accepts(member)])
