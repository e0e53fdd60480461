"""Turns any collection's content into an object, for code that handles every type."""

from mypy_extensions import i64

from shardkv.store.limits import DEFAULT_LIMITS
from shardkv.store.types.hash import Hash
from shardkv.store.types.list.list import List
from shardkv.store.types.set.set import Set
from shardkv.store.types.zset.zset import SortedSet
from shardkv.store.value import HASH, LIST, SET, Value


def as_collection(kind: i64, content: bytes | Value) -> Value:
    """Wrap a packed form, for reading only."""
    if not isinstance(content, bytes):
        return content
    if kind == HASH:
        return Hash(DEFAULT_LIMITS, content)
    if kind == SET:
        return Set(DEFAULT_LIMITS, content)
    return List(DEFAULT_LIMITS, content) if kind == LIST else SortedSet(DEFAULT_LIMITS, content)
