"""Empties sparse regions of memory, by replacing the objects in them with copies.

An allocator cannot be told where to put a copy, but it can be left no other choice. A round walks
over everything that the dbs hold, twice:

1. It counts each object in its region. Then the sparsest regions are condemned (regions.py).
2. It copies each object that is in a condemned region. A copy that lands in one is kept as a *plug*
   for that hole, and another is made. The originals are kept too, so their blocks are not reused.

At the end it frees the plugs and the originals, which leaves the condemned regions empty. The
copies have gone into holes of the other regions, so the process has hardly grown meanwhile.

Commands run between the steps. That is safe because a step only ever replaces an object with an
equal one, in the place where it has just found it. An object that the walk misses stays put.

This is the one module that reads the private fields of every type. A field that it does not know
costs memory, and never correctness.
"""

import sys
from collections.abc import Iterator
from typing import Any, Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from shardkv.store.compression.parts import NO_PARTS
from shardkv.store.database import Database
from shardkv.store.defrag.regions import LARGEST_IN_POOL, Regions, Space
from shardkv.store.table.slots import free_batch_size
from shardkv.store.table.table import Table
from shardkv.store.types.hash import Hash
from shardkv.store.types.list.list import List
from shardkv.store.types.set.set import Set
from shardkv.store.types.stream.chunks import Chunk, Chunks
from shardkv.store.types.stream.groups import Consumer, Group
from shardkv.store.types.stream.stream import Stream
from shardkv.store.types.zset.rank_tree import _Node
from shardkv.store.types.zset.zset import SortedSet
from shardkv.store.value import Value

_EFFORT_PER_STEP: Final = 1024  # One unit is a visit, or copying 256 bytes.
_LARGEST_MOVED: Final = 1 << 16  # Anything larger shares few of its pages.
_BYTES_HEADER: Final = 33
_MALLOC_HEADER: Final = 8
_LIST_SIZE: Final = sys.getsizeof([])
_PLUG: Final = bytes(LARGEST_IN_POOL)
_scratch: Final = BytesWriter()


@final
class Round:
    """Run `survey`, then `evacuate` for as long as it is wanted, and then all of `release`."""

    def __init__(self, dbs: list[Database], space: Space) -> None:
        self.regions = Regions(space)
        self._dbs = dbs
        self._in_pools = space.in_pools
        self._is_moving = False
        self._held: list[object] = []  # The plugs and the originals.
        self._lists: list[list[Any]] = []  # What the walk has yet to finish, the last one first.
        self._positions: list[int] = []  # Where it goes on in each of those.
        self._effort: i64 = 0
        self._must_retry = False  # The step ran out before the current item had found a place.
        # A *shell* is an object that only refers to data. These describe the current item's.
        self._shell_sizes: list[int] = []
        self._has_condemned_shell = False

    def survey(self) -> Iterator[None]:
        self._push(self._dbs)
        while self._step():
            yield

    def evacuate(self) -> Iterator[None]:
        yield from self.regions.condemn()
        self._is_moving = True
        self._push(self._dbs)
        while self._step():
            yield

    def release(self) -> Iterator[None]:
        held = self._held
        while held:
            del held[-min(free_batch_size(len(held)), i64(128)) :]
            yield

    # The walk

    def _push(self, items: list[Any]) -> None:
        if items:
            self._lists.append(items)
            self._positions.append(0)

    def _unwind(self, depth: i64) -> None:
        while len(self._lists) > depth:
            self._lists.pop()
            self._positions.pop()

    def _step(self) -> bool:
        self._effort = 0
        while self._lists and self._effort < _EFFORT_PER_STEP:
            self._walk_last_list()
        return len(self._lists) > 0

    def _walk_last_list(self) -> None:
        """Go on until it ends, an item has lists of its own, or the step has run out."""
        depth: i64 = len(self._lists)
        items = self._lists[depth - 1]
        at: i64 = self._positions[depth - 1]
        if at >= len(items):
            self._unwind(depth - 1)
            return
        while at < len(items) and self._effort < _EFFORT_PER_STEP and len(self._lists) == depth:
            self._effort += 1
            self._must_retry = False
            item: object = items[at]
            if item is not None:
                twin = self._bytes(item) if isinstance(item, bytes) else self._object(item)
                if twin is not item:
                    items[at] = twin
            if self._must_retry:
                self._unwind(depth)
            else:
                at += 1
        self._positions[depth - 1] = at

    # Moving

    def _bytes(self, data: bytes) -> bytes:
        size: i64 = len(data) + _BYTES_HEADER
        if len(data) < 2 or (size <= LARGEST_IN_POOL) != self._in_pools:
            return data
        if not self._is_moving:
            self.regions.count(id(data), _rounded(size))
            return data
        if size > _LARGEST_MOVED or not self._is_condemned(data, size):
            return data
        _scratch.truncate(0)
        _scratch.write(data)
        while True:
            self._effort += 2 + (size >> 8)
            twin = _scratch.getvalue()
            if not self._is_condemned(twin, size):
                self._held.append(data)
                return twin
            if not self._keep_plug(twin):
                return data

    def _object(self, item: object) -> object:
        depth: i64 = len(self._lists)
        self._effort += 4
        self._shell_sizes.clear()
        self._has_condemned_shell = False
        self._enter(item)
        if self._must_retry or not self._has_condemned_shell or not _can_renew(item):
            return item
        for size in self._shell_sizes:
            if not self._plug_holes(size):
                return item
        twin = self._renewed(item)
        self._held.append(item)
        self._unwind(depth)
        self._enter(twin)
        return twin

    def _renewed(self, item: object) -> object:
        if isinstance(item, Chunk):
            return item.copy()
        assert isinstance(item, Value)
        self._effort += 16 + (item.charged >> 8)
        twin = item.clone()
        # It takes the other's place in its table's totals.
        twin.charged, twin.timed, twin.stored = item.charged, item.timed, item.stored
        if item.parts is not NO_PARTS:
            twin.use_parts(item.parts)
        return twin

    def _plug_holes(self, size: i64) -> bool:
        """See to it that the next block of this size is in a region that stays."""
        while _BYTES_HEADER + 2 <= size <= LARGEST_IN_POOL:
            self._effort += 2
            plug = _PLUG[: size - _BYTES_HEADER]
            if not self._is_condemned(plug, size):
                break
            if not self._keep_plug(plug):
                return False
        return True

    def _keep_plug(self, plug: bytes) -> bool:
        """False if the step has run out."""
        self._held.append(plug)
        if self._effort >= _EFFORT_PER_STEP:
            self._must_retry = True
        return not self._must_retry

    def _is_condemned(self, item: object, size: i64) -> bool:
        address: i64 = id(item)
        return self.regions.is_condemned(address) or (
            not self._in_pools and self.regions.is_condemned(address + size - 1)
        )

    def _shell(self, shell: object) -> None:
        if not self._in_pools:
            return
        size: i64 = _LIST_SIZE if isinstance(shell, list) else sys.getsizeof(shell)
        if not self._is_moving:
            self.regions.count(id(shell), _rounded(size))
            return
        self._shell_sizes.append(size)
        if self.regions.is_condemned(id(shell)):
            self._has_condemned_shell = True

    # What each type holds

    def _enter(self, item: object) -> None:
        """Visit an object's own fields, and push its lists."""
        self._shell(item)
        if isinstance(item, (Hash, Set)):
            item._packed = self._bytes(item._packed)
            self._table(item._table)
        elif isinstance(item, List):
            ring = item._chunks
            self._shell(ring)
            ring._only = self._bytes(ring._only)
            self._list(ring._ring)
        elif isinstance(item, SortedSet):
            item._run = self._bytes(item._run)
            if item._index is not None:
                self._shell(item._index)
                self._shell(item._index.order)
                self._table(item._index.scores)
                self._enter(item._index.order._root)
        elif isinstance(item, _Node):
            self._list(item.runs)
            self._list(item.fence_members)
            self._list(item.children)
        elif isinstance(item, Database):
            self._table(item.table)
        else:
            self._enter_stream_part(item)

    def _enter_stream_part(self, item: object) -> None:
        if isinstance(item, Chunk):
            item.data = self._bytes(item.data)
            item.names = self._bytes(item.names)
        elif isinstance(item, Stream):
            self._shell(item.entries)
            self._chunks(item.entries.chunks)
            self._push(list(item.groups.values()))
        elif isinstance(item, Group):
            self._chunks(item._records.chunks)
            self._push(list(item.consumers.values()))
        elif isinstance(item, Consumer):
            self._chunks(item.ids.chunks)

    def _table(self, table: Table | None) -> None:
        if table is not None:
            # Its cursor would keep the original of a bucket.
            table._sought = None
            table.stand_before(b"")
            self._shell(table)
            self._shell(table.slots)
            self._list(table.slots._contents)
            self._list(table._buckets)

    def _chunks(self, chunks: Chunks) -> None:
        self._shell(chunks)
        self._list(chunks._slots)

    def _list(self, items: list[Any]) -> None:
        if items:
            self._shell(items)
            self._push(items)


def _can_renew(item: object) -> bool:
    if isinstance(item, Value):
        return item.stored and not item.shared and item.charged <= _LARGEST_MOVED
    return isinstance(item, Chunk) and len(item.data) > 0


def _rounded(size: i64) -> i64:
    """The memory that a block of this size takes."""
    return (size + (15 if size <= LARGEST_IN_POOL else 15 + _MALLOC_HEADER)) & -16
