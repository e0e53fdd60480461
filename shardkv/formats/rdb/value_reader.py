"""Reads a collection in any of its RDB forms, in short steps.

Elements are converted in bulk to the packed form, which a list takes as chunks, and another small
collection adopts whole. What cannot be adopted is unpacked and added one by one, and it is there
that duplicates and impossible scores are refused.
"""

import math
from collections.abc import Iterator
from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from shardkv.formats.errors import FormatError, unsupported
from shardkv.formats.rdb import codes as rdb
from shardkv.formats.rdb.encoding import read_count, read_length, read_string, read_unsigned
from shardkv.formats.rdb.intset_codec import read_intset
from shardkv.formats.rdb.listpack import read_listpack, read_scored_listpack, score_in
from shardkv.formats.rdb.old_packings import read_ziplist, read_zipmap
from shardkv.formats.rdb.packing import read_packed, read_records
from shardkv.formats.rdb.stream_codec import read_stream
from shardkv.formats.source import Source
from shardkv.protocol.numbers import as_int
from shardkv.store.limits import DEFAULT_LIMITS, Limits
from shardkv.store.types.hash import Hash
from shardkv.store.types.list.list import List
from shardkv.store.types.packed import unpack
from shardkv.store.types.set.intset import count_numbers, spell_numbers
from shardkv.store.types.set.set import Set
from shardkv.store.types.stream.stream import Stream
from shardkv.store.types.survey import count_if_small
from shardkv.store.types.zset.scored_run import unpack_records
from shardkv.store.types.zset.zset import SortedSet
from shardkv.store.value import NO_DEADLINE, Value

_ELEMENTS_PER_STEP: Final = 512
_PLAIN_NODE: Final = 1
_PACKED_NODE: Final = 2
_TEXT_NAN: Final = 253
_TEXT_INFINITY: Final = 254
_TEXT_MINUS_INFINITY: Final = 255
_VALKEY_NO_DEADLINE: Final = -1
_LAST_FIELD_DEADLINE: Final = (1 << 48) - 1
_MODULE_LETTERS: Final = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_"


def _mask_of(*rdb_types: int) -> int:
    """A bit for each type. Compiled code would search a tuple as objects."""
    return sum([1 << rdb_type for rdb_type in rdb_types])


_LIST_TYPES: Final[i64] = _mask_of(
    rdb.TYPE_LIST_NODES, rdb.TYPE_LIST, rdb.TYPE_LIST_ZIPLISTS, rdb.TYPE_LIST_ZIPLIST
)
_SET_TYPES: Final[i64] = _mask_of(rdb.TYPE_SET, rdb.TYPE_SET_LISTPACK, rdb.TYPE_SET_INTSET)
_ZSET_TYPES: Final[i64] = _mask_of(
    rdb.TYPE_ZSET, rdb.TYPE_ZSET_LISTPACK, rdb.TYPE_ZSET_ZIPLIST, rdb.TYPE_ZSET_TEXT
)
_HASH_TYPES: Final[i64] = _mask_of(
    rdb.TYPE_HASH,
    rdb.TYPE_HASH_LISTPACK,
    rdb.TYPE_HASH_ZIPLIST,
    rdb.TYPE_HASH_ZIPMAP,
    rdb.TYPE_HASH_DEADLINES,
    rdb.TYPE_HASH_LISTPACK_DEADLINES,
)
_ZIPLIST_TYPES: Final[i64] = _mask_of(
    rdb.TYPE_HASH_ZIPLIST, rdb.TYPE_ZSET_ZIPLIST, rdb.TYPE_LIST_ZIPLIST
)
# The whole value is stored as one RDB string.
_ONE_STRING_TYPES: Final[i64] = _ZIPLIST_TYPES | _mask_of(
    rdb.TYPE_HASH_LISTPACK,
    rdb.TYPE_SET_LISTPACK,
    rdb.TYPE_ZSET_LISTPACK,
    rdb.TYPE_HASH_LISTPACK_DEADLINES,
    rdb.TYPE_SET_INTSET,
    rdb.TYPE_HASH_ZIPMAP,
)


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
        if not _is_among(rdb_type, _ONE_STRING_TYPES):
            self._left = read_count(source)
            if wanted and isinstance(self.value, (Hash, Set, SortedSet)):
                self.value.reserve(self._left)
        elif wanted:
            self._read_whole()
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
            self._read_node()
        elif isinstance(value, SortedSet):
            self._read_scored(value, count)
        elif isinstance(value, Hash) and self._type != rdb.TYPE_HASH:
            for _item in range(count):
                self._read_field(value)
        else:
            strings = count * 2 if self._type == rdb.TYPE_HASH else count
            packed, rest = read_packed(self._source, strings)
            if rest is None:
                self._add_packed(packed)
            else:
                self._add(unpack(packed) + rest)
        self._left -= count
        return self._left > 0

    def _read_whole(self) -> None:
        source = self._source
        value = self.value
        if _is_among(self._type, _ZIPLIST_TYPES):
            self._add(read_ziplist(source))
        elif self._type == rdb.TYPE_HASH_ZIPMAP:
            self._add(read_zipmap(source))
        elif self._type == rdb.TYPE_HASH_LISTPACK_DEADLINES:
            self._add(unpack(read_listpack(source)))
        elif isinstance(value, SortedSet):
            self._add_records(value, read_scored_listpack(source))
        elif isinstance(value, Set) and self._type == rdb.TYPE_SET_INTSET:
            intset = read_intset(source)
            if not value.adopt_intset(intset):
                self._add(spell_numbers(intset, 0, count_numbers(intset)))
        else:
            self._add_packed(read_listpack(source))

    def _read_node(self) -> None:
        source = self._source
        if self._type == rdb.TYPE_LIST_ZIPLISTS:
            self._add(read_ziplist(source))
            return
        container = read_length(source)
        if container == _PLAIN_NODE or (container == _PACKED_NODE and not self._wanted):
            self._add([read_string(source)])
        elif container == _PACKED_NODE:
            self._add_packed(read_listpack(source))
        else:
            raise source.corrupt("unknown kind of list node")

    def _read_scored(self, zset: SortedSet, count: i64) -> None:
        if self._type == rdb.TYPE_ZSET and zset.inline() is not None:
            self._add_records(zset, read_records(self._source, count))
            return
        members: list[bytes] = []
        scores: list[float] = []
        for _item in range(count):
            members.append(read_string(self._source))
            scores.append(self._read_score())
        self._add_scored(zset, members, scores)

    def _read_score(self) -> float:
        if self._type == rdb.TYPE_ZSET:
            return self._source.double()
        size = self._source.byte()
        if size == _TEXT_INFINITY:
            return math.inf
        if size == _TEXT_MINUS_INFINITY:
            return -math.inf
        return math.nan if size == _TEXT_NAN else score_in(self._source.take(size))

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

    def _add_packed(self, packed: bytes) -> None:
        if not self._wanted:
            return
        value = self.value
        if isinstance(value, List):
            value.extend(packed)
        elif isinstance(value, Hash) and value.is_gone() and _is_small_hash(value.limits, packed):
            self.value = Hash(value.limits, packed)
        elif not (isinstance(value, Set) and value.is_gone() and value.adopt(packed)):
            self._add(unpack(packed))

    def _add_records(self, zset: SortedSet, records: bytes) -> None:
        if self._wanted and not (zset.is_gone() and zset.adopt(records)):
            members: list[bytes] = []
            scores: list[float] = []
            unpack_records(records, members, scores)
            self._add_scored(zset, members, scores)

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
            scores = [score_in(items[at]) for at in range(i64(1), count, 2)]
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
    if _is_among(rdb_type, _HASH_TYPES):
        return Hash(limits)
    if _is_among(rdb_type, _SET_TYPES):
        return Set(limits)
    if _is_among(rdb_type, _ZSET_TYPES):
        return SortedSet(limits)
    if _is_among(rdb_type, _LIST_TYPES):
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


def _is_among(rdb_type: i64, mask: i64) -> bool:
    return rdb_type <= rdb.TYPE_ARRAY and mask >> rdb_type & 1 != 0


def _is_small_hash(limits: Limits, packed: bytes) -> bool:
    return count_if_small(packed, limits.hash_entries, limits.hash_value, 0, True) >= 0


def module_refusal(source: Source) -> FormatError:
    """The error for a module's value. Its type's nine-letter name is encoded in a number."""
    number = read_unsigned(source)
    name = "".join([_MODULE_LETTERS[number >> shift & 63] for shift in range(58, 9, -6)])
    return unsupported(f"data of the module type {name}")
