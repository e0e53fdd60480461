"""Intersections, unions and differences of sets."""

from mypy_extensions import i64

from shardkv.commands.sets.sets import command, reply_members
from shardkv.engine.call import Call
from shardkv.engine.command import ALSO_READS, GROWS, READONLY, WRITE
from shardkv.engine.keyspec import counted_keys, key, key_range
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import INT64_MAX, parse_int_between
from shardkv.store.types.set.indexed_set import IndexedSet
from shardkv.store.types.set.set import Set, in_set_order, merged_intsets, set_of, set_or_new


@command(
    "SINTER key [key ...]",
    "Returns the members that all the sets have.",
    arity=-2,
    flags=READONLY,
    keys=key_range("RO access"),
)
def sinter(call: Call) -> None:
    reply_members(call.reply, _intersection(_find_all(call, call.args)))


@command(
    "SINTERSTORE destination key [key ...]",
    "Stores the members that all the sets have.",
    arity=-3,
    flags=WRITE | GROWS | ALSO_READS,
    keys=key("OW update") + key_range("RO access", 2),
)
def sinterstore(call: Call) -> None:
    _store(call, set_of(call.db.limits, _intersection(_find_all(call, call.args[1:]))))


@command(
    "SUNION key [key ...]",
    "Returns the members that any of the sets has.",
    arity=-2,
    flags=READONLY,
    keys=key_range("RO access"),
)
def sunion(call: Call) -> None:
    sets = _find_all(call, call.args)
    merged = merged_intsets(call.db.limits, sets)
    reply_members(
        call.reply,
        in_set_order(call.db.limits, _union(sets)) if merged is None else merged.members(),
    )


@command(
    "SUNIONSTORE destination key [key ...]",
    "Stores the members that any of the sets has.",
    arity=-3,
    flags=WRITE | GROWS | ALSO_READS,
    keys=key("OW update") + key_range("RO access", 2),
)
def sunionstore(call: Call) -> None:
    sets = _find_all(call, call.args[1:])
    merged = merged_intsets(call.db.limits, sets)
    _store(call, set_of(call.db.limits, _union(sets)) if merged is None else merged)


@command(
    "SDIFF key [key ...]",
    "Returns the members that the first set alone has.",
    arity=-2,
    flags=READONLY,
    keys=key_range("RO access"),
)
def sdiff(call: Call) -> None:
    reply_members(call.reply, in_set_order(call.db.limits, _difference(_find_all(call, call.args))))


@command(
    "SDIFFSTORE destination key [key ...]",
    "Stores the members that the first set alone has.",
    arity=-3,
    flags=WRITE | GROWS | ALSO_READS,
    keys=key("OW update") + key_range("RO access", 2),
)
def sdiffstore(call: Call) -> None:
    _store(call, set_of(call.db.limits, _difference(_find_all(call, call.args[1:]))))


@command(
    "SINTERCARD numkeys key [key ...] [LIMIT limit]",
    "Counts the members that all the sets have.",
    arity=-3,
    flags=READONLY,
    keys=counted_keys("RO access"),
)
def sintercard(call: Call) -> None:
    args = call.args
    end = parse_int_between(args[0], 1, INT64_MAX, b"ERR numkeys should be greater than 0") + 1
    if end > len(args):
        raise ReplyError(b"ERR Number of keys can't be greater than number of args")
    limit = 0
    for at in range(end, len(args), 2):
        if args[at].upper() != b"LIMIT" or at + 1 == len(args):
            raise ReplyError(SYNTAX)
        limit = parse_int_between(args[at + 1], 0, INT64_MAX, b"ERR LIMIT can't be negative")
    call.reply.integer(len(_intersection(_find_all(call, args[1:end]), limit or INT64_MAX)))


def _find_all(call: Call, names: list[bytes]) -> list[Set]:
    return [set_or_new(call.db, name) for name in names]


def _store(call: Call, result: Set) -> None:
    call.db.replace(call.args[0], result, call.command.name)
    call.reply.integer(result.size())


def _size_of(members: Set) -> int:
    return members.size()


def _intersection(sets: list[Set], limit: i64 = INT64_MAX) -> list[bytes]:
    sets.sort(key=_size_of)
    others = sets[1:]
    common: list[bytes] = []
    cursor: i64 = 0
    while True:
        chunk: list[bytes] = []
        cursor = sets[0].chunk(cursor, chunk)
        for other in others:
            chunk = [member for member in chunk if other.has(member)]
        common.extend(chunk)
        if len(common) >= limit:
            return common[:limit]
        if cursor == 0:
            return common


def _union(sets: list[Set]) -> list[bytes]:
    indexed = IndexedSet(sets[0].size())
    for members in sets:
        for member in members.members():
            indexed.add_or_find(member)
    return indexed.members


def _difference(sets: list[Set]) -> list[bytes]:
    left = sets[0].members()
    # Small sets are merged into one Python set, and large ones are probed for each member. That is
    # fast both for many sets and for huge ones.
    listed: set[bytes] = set()
    for other in sets[1:]:
        if other.size() * 2 < len(left):
            listed.update(other.members())
        else:
            left = [member for member in left if not other.has(member)]
    return [member for member in left if member not in listed] if listed else left
