"""Reads a collection in any of its RDB forms, in short steps."""

import math
from collections.abc import Iterator
from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from shardkv.formats.errors import FormatError, unsupported
from shardkv.formats.rdb import codes as rdb
from shardkv.formats.rdb.encoding import read_count, read_length, read_string, read_unsigned
from shardkv.formats.rdb.listpack import read_listpack
from shardkv.formats.rdb.old_packings import read_intset, read_ziplist, read_zipmap
from shardkv.formats.rdb.stream_codec import read_stream
from shardkv.formats.source import Source
from shardkv.protocol.numbers import as_float, as_int
from shardkv.store.limits import DEFAULT_LIMITS, Limits
from shardkv.store.types.hash import Hash
from shardkv.store.types.list.list import List
from shardkv.store.types.set.set import Set
from shardkv.store.types.stream.stream import Stream
from shardkv.store.types.zset.zset import SortedSet
from shardkv.store.value import NO_DEADLINE, Value

_ELEMENTS_PER_STEP: Final = 256
_PLAIN_NODE: Final = 1
_PACKED_NODE: Final = 2
_TEXT_NAN: Final = 253
_TEXT_INFINITY: Final = 254
_TEXT_MINUS_INFINITY: Final = 255
_VALKEY_NO_DEADLINE: Final = -1
_LAST_FIELD_DEADLINE: Final = (1 << 48) - 1
_MODULE_LETTERS: Final = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_"

_LIST_TYPES: Final = (
    rdb.TYPE_LIST_NODES,
    rdb.TYPE_LIST,
    rdb.TYPE_LIST_ZIPLISTS,
    rdb.TYPE_LIST_ZIPLIST,
)
_SET_TYPES: Final = (rdb.TYPE_SET, rdb.TYPE_SET_LISTPACK, rdb.TYPE_SET_INTSET)
_ZSET_TYPES: Final = (
    rdb.TYPE_ZSET,
    rdb.TYPE_ZSET_LISTPACK,
    rdb.TYPE_ZSET_ZIPLIST,
    rdb.TYPE_ZSET_TEXT,
)
_HASH_TYPES: Final = (
    rdb.TYPE_HASH,
    rdb.TYPE_HASH_LISTPACK,
    rdb.TYPE_HASH_ZIPLIST,
    rdb.TYPE_HASH_ZIPMAP,
    rdb.TYPE_HASH_DEADLINES,
    rdb.TYPE_HASH_LISTPACK_DEADLINES,
)
_LISTPACK_TYPES: Final = (
    rdb.TYPE_HASH_LISTPACK,
    rdb.TYPE_SET_LISTPACK,
    rdb.TYPE_ZSET_LISTPACK,
    rdb.TYPE_HASH_LISTPACK_DEADLINES,
)
_ZIPLIST_TYPES: Final = (rdb.TYPE_HASH_ZIPLIST, rdb.TYPE_ZSET_ZIPLIST, rdb.TYPE_LIST_ZIPLIST)


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class ValueReader:
    """Call `step` until it returns False. Then `value` is whole, though it may be empty.

    `limits` are those of the db that will hold the value. With None, the value is only skipped.
    """

    def __init__(self, source: Source, rdb_type: i64, version: i64, limits: Limits | None) -> None:
        wanted = limits is not None
        self.value = _begin(source, rdb_type, version, DEFAULT_LIMITS if limits is None else limits)
        self._source = source
        self._type = rdb_type
        self._wanted = wanted
        self._left: i64 = 0  # The elements, or a list's nodes, that are still to be read.
        self._earliest: i64 = 0  # Fields' deadlines are stored as offsets from this one.
        self._stream_slices: Iterator[None] | None = None
        if isinstance(self.value, Stream):
            self._stream_slices = read_stream(source, rdb_type, self.value, wanted)
            return
        if rdb_type == rdb.TYPE_HASH_DEADLINES or rdb_type == rdb.TYPE_HASH_LISTPACK_DEADLINES:
            self._earliest = source.int64()
        if not _is_packed(rdb_type):
            self._left = read_count(source)
            if wanted and isinstance(self.value, (Hash, Set, SortedSet)):
                self.value.reserve(self._left)
        elif wanted:
            self._add(_read_packed(source, rdb_type))
        else:
            read_string(source)

    def step(self) -> bool:
        if self._stream_slices is not None:
            for _ in self._stream_slices:
                return True
            return False
        value = self.value
        count = min(self._left, i64(_ELEMENTS_PER_STEP))
        if count == 0:
            return False
        if self._type == rdb.TYPE_LIST_NODES or self._type == rdb.TYPE_LIST_ZIPLISTS:
            count = 1
            self._add(self._read_node())
        elif isinstance(value, SortedSet):
            members: list[bytes] = []
            scores: list[float] = []
            for _item in range(count):
                members.append(read_string(self._source))
                scores.append(self._read_score())
            self._add_scored(value, members, scores)
        elif isinstance(value, Hash) and self._type != rdb.TYPE_HASH:
            for _item in range(count):
                self._read_field(value)
        else:
            strings = count * 2 if self._type == rdb.TYPE_HASH else count
            self._add([read_string(self._source) for _item in range(strings)])
        self._left -= count
        return self._left > 0

    def _read_node(self) -> list[bytes]:
        if self._type == rdb.TYPE_LIST_ZIPLISTS:
            return read_ziplist(self._source)
        container = read_length(self._source)
        if container == _PLAIN_NODE or (container == _PACKED_NODE and not self._wanted):
            return [read_string(self._source)]
        if container == _PACKED_NODE:
            return read_listpack(self._source)
        raise self._source.corrupt("unknown kind of list node")

    def _read_score(self) -> float:
        if self._type == rdb.TYPE_ZSET:
            return self._source.double()
        size = self._source.byte()
        if size == _TEXT_INFINITY:
            return math.inf
        if size == _TEXT_MINUS_INFINITY:
            return -math.inf
        return math.nan if size == _TEXT_NAN else _score_in(self._source.take(size))

    def _read_field(self, fields: Hash) -> None:
        source = self._source
        deadline: int = NO_DEADLINE
        if self._type == rdb.TYPE_HASH_DEADLINES:
            offset = read_unsigned(source)
            if offset:
                deadline = max(int(self._earliest) + offset - 1, 1)
        field = read_string(source)
        data = read_string(source)
        if self._type == rdb.TYPE_VALKEY_HASH_DEADLINES:
            stored: int = source.int64()
            if stored != _VALKEY_NO_DEADLINE:
                deadline = min(max(stored, 1), _LAST_FIELD_DEADLINE)
        if self._wanted:
            self._add_field(fields, field, data, deadline)

    def _add(self, items: list[bytes]) -> None:
        if not self._wanted:
            return
        value = self.value
        count: i64 = len(items)
        if isinstance(value, List):
            value.push_all(items, 0, False)
        elif isinstance(value, Set):
            self._require_distinct(value.add_all(items) == count)
        elif isinstance(value, SortedSet):
            self._require_groups(count, 2)
            scores = [_score_in(items[at]) for at in range(i64(1), count, 2)]
            self._add_scored(value, items[::2], scores)
        elif isinstance(value, Hash) and self._type == rdb.TYPE_HASH_LISTPACK_DEADLINES:
            self._require_groups(count, 3)
            for at in range(i64(0), count, 3):
                self._add_field(value, items[at], items[at + 1], as_int(items[at + 2]))
        elif isinstance(value, Hash):
            self._require_groups(count, 2)
            self._require_distinct(value.put_all(items) * 2 == count)

    def _add_scored(self, zset: SortedSet, members: list[bytes], scores: list[float]) -> None:
        if not self._wanted:
            return
        for score in scores:
            if math.isnan(score):
                raise self._source.corrupt("a score is not a number")
        self._require_distinct(zset.load(members, scores))

    def _add_field(self, fields: Hash, field: bytes, data: bytes, deadline: int | None) -> None:
        if deadline is None or deadline < 0 or deadline > _LAST_FIELD_DEADLINE:
            raise self._source.corrupt("a field's deadline is out of range")
        self._require_distinct(fields.put(field, data, deadline))

    def _require_distinct(self, distinct: bool) -> None:
        if not distinct:
            raise self._source.corrupt("a member or field occurs twice")

    def _require_groups(self, count: i64, size: i64) -> None:
        if count % size:
            raise self._source.corrupt("a member or field lacks its value")


def _begin(source: Source, rdb_type: i64, version: i64, limits: Limits) -> Value:
    if rdb_type in _HASH_TYPES:
        return Hash(limits)
    if rdb_type in _SET_TYPES:
        return Set(limits)
    if rdb_type in _ZSET_TYPES:
        return SortedSet(limits)
    if rdb_type in _LIST_TYPES:
        return List(limits)
    if rdb_type == rdb.TYPE_MODULE or rdb_type == rdb.TYPE_MODULE_OLD:
        raise module_refusal(source)
    # From here on, Redis and Valkey number their types differently.
    if version == rdb.VALKEY_VERSION and rdb_type > rdb.TYPE_STREAM:
        if rdb_type == rdb.TYPE_VALKEY_HASH_DEADLINES:
            return Hash(limits)
    elif rdb_type in rdb.STREAM_TYPES:
        return Stream(limits)
    elif rdb_type == rdb.TYPE_ARRAY:
        raise unsupported("a value of type array")
    raise source.corrupt(f"unknown value type {rdb_type}")


def _is_packed(rdb_type: i64) -> bool:
    """Whether the whole value is stored as one RDB string."""
    if rdb_type in _LISTPACK_TYPES or rdb_type in _ZIPLIST_TYPES:
        return True
    return rdb_type in (rdb.TYPE_SET_INTSET, rdb.TYPE_HASH_ZIPMAP)


def _read_packed(source: Source, rdb_type: i64) -> list[bytes]:
    if rdb_type in _LISTPACK_TYPES:
        return read_listpack(source)
    if rdb_type in _ZIPLIST_TYPES:
        return read_ziplist(source)
    return read_intset(source) if rdb_type == rdb.TYPE_SET_INTSET else read_zipmap(source)


def _score_in(text: bytes) -> float:
    score = as_float(text)
    return math.nan if score is None else score


def module_refusal(source: Source) -> FormatError:
    """The error for a module's value. Its type's nine-letter name is encoded in a number."""
    number = read_unsigned(source)
    name = "".join([_MODULE_LETTERS[number >> shift & 63] for shift in range(58, 9, -6)])
    return unsupported(f"data of the module type {name}")
