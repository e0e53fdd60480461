"""A collection as an object, for code that takes any type."""

from mypy_extensions import i64

from shardkv.store.types.hash import Hash
from shardkv.store.types.list.list import List
from shardkv.store.types.set.set import Set
from shardkv.store.types.zset.zset import SortedSet
from shardkv.store.value import HASH, LIST, SET, Value


def as_collection(kind: i64, content: bytes | Value) -> Value:
    if not isinstance(content, bytes):
        return content
    if kind == HASH:
        return Hash(content)
    if kind == SET:
        return Set(content)
    return List(content) if kind == LIST else SortedSet(content)
