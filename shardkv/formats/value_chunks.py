"""Iterates over any stored collection in chunks, for the writers of files."""

from typing import cast, final

from mypy_extensions import i64, mypyc_attr

from shardkv.store.types.hash import Hash
from shardkv.store.types.list.list import List
from shardkv.store.types.set.set import Set
from shardkv.store.types.string.edited import Text
from shardkv.store.types.zset.zset import SortedSet
from shardkv.store.value import Value


def string_data(content: bytes | Value) -> bytes | bytearray:
    return content if isinstance(content, bytes) else cast(Text, content).data


def has_field_deadlines(content: bytes | Value) -> bool:
    return isinstance(content, Hash) and content.has_deadlines()


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class ValueChunks:
    """Each `advance` sets `items` to the next chunk.

    For a hash they are fields and values, alternating. For a sorted set, `scores` has their scores.
    """

    def __init__(self, value: Value) -> None:
        self.items: list[bytes] = []
        self.scores: list[float] = []
        self._value = value
        self._cursor: i64 = 0
        self._ended = False

    def advance(self) -> bool:
        if self._ended:
            return False
        value = self._value
        self.items = []
        if isinstance(value, Hash):
            self._cursor = value.chunk(self._cursor, self.items)
        elif isinstance(value, SortedSet):
            self.scores = []
            self._cursor = value.scored_chunk(self._cursor, self.items, self.scores)
        elif isinstance(value, List):
            self._cursor = value.chunk(self._cursor, self.items)
        else:
            self._cursor = cast(Set, value).chunk(self._cursor, self.items)
        self._ended = self._cursor == 0
        return True
