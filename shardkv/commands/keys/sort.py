"""Sorting a list, a set or a sorted set, by its elements or by other keys."""

from typing import Final, cast, final

from mypy_extensions import i64

from shardkv.engine.access.authorization import may_read_any_key
from shardkv.engine.call import Call
from shardkv.engine.command import ALSO_READS, GROWS, OWN, READONLY, WRITE
from shardkv.engine.keyspec import key, keys_found_by
from shardkv.engine.registry import Family
from shardkv.protocol.errors import SYNTAX, WRONG_TYPE, ReplyError
from shardkv.protocol.numbers import parse_float, parse_int
from shardkv.store.types.hash import find_hash
from shardkv.store.types.list.list import List
from shardkv.store.types.set.set import Set
from shardkv.store.types.unpack import as_collection
from shardkv.store.types.zset.scored_range import RangeBuilder
from shardkv.store.types.zset.zset import SortedSet
from shardkv.store.value import LIST, SET, ZSET, Value

command: Final = Family("generic", "set sortedset list dangerous")

_OPTIONS: Final = (
    "[BY pattern] [LIMIT offset count] [GET pattern [GET pattern ...]] [ASC | DESC] [ALPHA]"
)
_OPERAND_COUNTS: Final = {b"LIMIT": 2, b"BY": 1, b"GET": 1, b"STORE": 1}
_SPACE: Final = 32
_NOT_A_SCORE: Final = b"ERR One or more scores can't be converted into double"


@final
class Pattern:
    """A BY or GET pattern: `#` for the element, or a key name with `*` and perhaps `->field`."""

    def __init__(self, text: bytes) -> None:
        self._is_element = text == b"#"
        self._prefix, star, rest = text.partition(b"*")
        self.has_star = len(star) > 0
        suffix, _, self._field = rest.partition(b"->")
        self._suffix = suffix if self._field else rest

    def fetch(self, call: Call, element: bytes) -> bytes | None:
        if not self.has_star:
            return element if self._is_element else None
        name = self._prefix + element + self._suffix
        try:
            if not self._field:
                return call.db.string(name)
            fields = find_hash(call.db, name)
        except ReplyError:  # A key of another type counts as missing.
            return None
        return None if fields is None else fields.get(self._field)


@final
class SortOptions:
    def __init__(self, call: Call) -> None:
        self.descending = False
        self.alpha = False
        self.offset = 0
        self.count = -1
        self.unsorted = False
        self.by: Pattern | None = None
        self.gets: list[Pattern] = []
        self.destination: bytes | None = None
        args = call.args
        at = 1
        while at < len(args):
            option = args[at].upper()
            end = at + 1 + _OPERAND_COUNTS.get(option, 0)
            if end > len(args):
                raise ReplyError(SYNTAX)
            self._take(call, option, args[at + 1 : end])
            at = end

    def window(self, size: int) -> tuple[int, int]:
        start = min(max(self.offset, 0), size)
        return start, size if self.count < 0 else min(start + self.count, size)

    def _take(self, call: Call, option: bytes, operands: list[bytes]) -> None:
        if option in (b"ASC", b"DESC"):
            self.descending = option == b"DESC"
        elif option == b"ALPHA":
            self.alpha = True
        elif option == b"LIMIT":
            self.offset = parse_int(operands[0])
            self.count = parse_int(operands[1])
        elif option == b"STORE" and call.command.flags & WRITE:
            self.destination = operands[0]
        elif option == b"BY":
            pattern = Pattern(operands[0])
            if pattern.has_star:
                _check_access(call, option)
                self.by = pattern
            else:
                self.unsorted = True
        elif option == b"GET":
            _check_access(call, option)
            self.gets.append(Pattern(operands[0]))
        else:
            raise ReplyError(SYNTAX)


def _check_access(call: Call, option: bytes) -> None:
    if not may_read_any_key(call):
        raise ReplyError(
            b"ERR " + option + b" option of SORT denied due to insufficient ACL permissions."
        )


def _patterned_keys(args: list[bytes]) -> list[tuple[int, str]]:
    """The keys of BY and GET depend on the data, so none is declared.

    `_check_access` covers them.
    """
    return []


def _destination_key(args: list[bytes]) -> list[tuple[int, str]]:
    found: list[tuple[int, str]] = []
    at = 1
    while at + 1 < len(args):
        option = args[at].upper()
        if option == b"STORE":
            found = [(at + 2, "OW update")]
        at += 1 + _OPERAND_COUNTS.get(option, 0)
    return found


_SOURCE_KEYS: Final = key("RO access") + keys_found_by("RO access", _patterned_keys)


@command(
    f"SORT key {_OPTIONS} [STORE destination]",
    "Sorts a list, a set or a sorted set, and returns or stores the result.",
    arity=-2,
    in_tenant=OWN,
    flags=WRITE | GROWS | ALSO_READS,
    keys=_SOURCE_KEYS + keys_found_by("OW update", _destination_key),
)
def sort(call: Call) -> None:
    options = SortOptions(call)
    elements = _arrange(call, options)
    results: list[bytes | None] = []
    for element in elements:
        if not options.gets:
            results.append(element)
        for pattern in options.gets:
            results.append(pattern.fetch(call, element))
    if options.destination is None:
        call.reply.array(len(results))
        for result in results:
            call.reply.bulk_or_null(result)
    else:
        stored = List(call.db.limits)
        stored.push_all([result or b"" for result in results], 0, False)
        call.db.replace(options.destination, stored, b"sortstore")
        call.reply.integer(len(results))


@command(
    f"SORT_RO key {_OPTIONS}",
    "Sorts a list, a set or a sorted set, and returns the result.",
    arity=-2,
    in_tenant=OWN,
    flags=READONLY,
    keys=_SOURCE_KEYS,
)
def sort_ro(call: Call) -> None:
    sort(call)


def _arrange(call: Call, options: SortOptions) -> list[bytes]:
    """The elements that LIMIT selects, in order."""
    entry = call.db.entry(call.args[0])
    if entry is None:
        return []
    if entry.kind != LIST and entry.kind != SET and entry.kind != ZSET:
        raise ReplyError(WRONG_TYPE)
    source = as_collection(entry.kind, entry.content)
    size: int = source.size()
    start, stop = options.window(size)
    if not isinstance(source, Set):
        if not options.unsorted:
            return _sorted(call, options, _read(source, 0, size))[start:stop]
        if options.descending:
            return _read(source, size - stop, size - start)[::-1]
        return _read(source, start, stop)
    members = source.members()
    # A set's own order differs between runs, so a stored result or a script must not depend on it.
    must_repeat = options.destination is not None or not call.may_block
    if not options.unsorted:
        members = _sorted(call, options, sorted(members) if must_repeat else members)
    elif must_repeat:
        members.sort(reverse=options.descending)
    return members[start:stop]


def _read(source: Value, start: i64, stop: i64) -> list[bytes]:
    if isinstance(source, List):
        return source.items(start, stop)
    return cast(SortedSet, source).records(start, stop).members()


def _sorted(call: Call, options: SortOptions, elements: list[bytes]) -> list[bytes]:
    by = options.by
    if not options.alpha:
        out = RangeBuilder()
        for item in elements:
            out.add(_score(item if by is None else by.fetch(call, item)), item)
        elements = out.build().in_order().members()
        return elements[::-1] if options.descending else elements
    if by is None:
        return sorted(elements, reverse=options.descending)
    weights = [_collation_key(by.fetch(call, item)) for item in elements]
    order = sorted(range(len(elements)), key=weights.__getitem__, reverse=options.descending)
    return [elements[at] for at in order]


def _score(weight: bytes | None) -> float:
    if weight is None or len(weight) == 0:
        return 0.0
    return parse_float(weight if weight[0] > _SPACE else weight.lstrip(), _NOT_A_SCORE)


def _collation_key(weight: bytes | None) -> bytes:
    """The sort key for ALPHA. A missing weight comes before an empty one."""
    return b"" if weight is None else b"+" + weight
