"""Lists, as a sequence of immutable chunks.

A push or pop rebuilds the chunk at that end, so the end chunks are kept small. Further in, chunks
are merged, to save memory.
"""

from typing import Final, cast, final

from librt.strings import BytesWriter
from mypy_extensions import i64, mypyc_attr

from shardkv.protocol.compare import equal_at
from shardkv.protocol.reply import write_bulk
from shardkv.store.compression.parts import CompressedParts
from shardkv.store.compression.recoder import Recoder
from shardkv.store.database import Database
from shardkv.store.limits import Limits
from shardkv.store.types.list.chunk_ring import BARE, CHUNK_BYTES, CHUNK_ITEMS, LONG_ITEM, ChunkRing
from shardkv.store.types.listing import LISTED_BYTES
from shardkv.store.types.packed import (
    bounds,
    count_items,
    item_at,
    packed_size,
    skip,
    splice,
    unpack,
    without_items,
    write_as_bulks,
    write_item,
)
from shardkv.store.value import LIST, Value

_FEW: Final = 8  # More items than this are packed as a new chunk, and not pushed one by one.
_END_ITEMS: Final = 16
_END_BYTES: Final = 472  # With its header, this fits Python's fast allocator (512 bytes).
_ONLY_CHUNK_ITEMS: Final = 64  # A second chunk needs a ring, so a sole chunk may grow larger.
_ONLY_CHUNK_BYTES: Final = 1024
_CHUNKS_FREED_AT_ONCE: Final = 512
_OVERHEAD: Final = 176


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class List(Value):
    def __init__(self, limits: Limits, packed: bytes = b"") -> None:
        super().__init__(LIST, limits)
        self._size = count_items(packed)
        self._chunks = ChunkRing()
        # Redis would hold it as a quicklist. This only affects OBJECT ENCODING.
        self._large = False
        if self._size:
            self._chunks.insert(0, packed, self._size)

    def size(self) -> i64:
        return self._size

    def footprint(self) -> i64:
        return _OVERHEAD + self._chunks.footprint()

    def clone(self) -> "List":
        twin = List(self.limits)
        twin._size = self._size
        twin._chunks = self._chunks.copy()
        twin.parts = twin._chunks.parts
        twin._large = self._large
        return twin

    def encoding(self) -> bytes:
        return b"quicklist" if self._large else b"listpack"

    def inline(self) -> bytes | None:
        chunks = self._chunks
        if self._large or chunks.length != 1 or chunks.count(0) == BARE:
            return None
        return chunks.data(0)

    def has_parts(self) -> bool:
        return True

    def use_parts(self, parts: CompressedParts) -> None:
        self.parts = self._chunks.parts = parts

    def recode(self, cursor: i64, recoder: Recoder) -> i64:
        return self._chunks.recode(cursor, recoder)

    def free_part(self) -> bool:
        chunks = self._chunks
        chunks.remove(0, min(chunks.length, i64(_CHUNKS_FREED_AT_ONCE)))
        return chunks.length == 0

    # The ends

    def push_all(self, items: list[bytes], start: i64, left: bool) -> None:
        """Push `items[start:]`."""
        while len(items) - start > _FEW:
            start = self._push_chunk(items, start, left)
        for at in range(start, i64(len(items))):
            self.push(items[at], left)

    def extend(self, packed: bytes) -> None:
        """Push packed items on the right, in full chunks."""
        at: i64 = 0
        while at < len(packed):
            start, end = bounds(packed, at)
            if end - start >= LONG_ITEM:
                self.push(packed[start:end], False)
                at = end
            else:
                at = self._fill_last_chunk(packed, at, end - at)

    def push(self, item: bytes, left: bool) -> None:
        chunks = self._chunks
        end = chunks.nth(0, left)
        if chunks.length and self._has_room_at_end(end, item):
            data = chunks.data(end)
            at = i64(0) if left else i64(len(data))
            chunks.put(end, splice(data, at, at, item), chunks.count(end) + 1)
        else:
            chunks.insert_item(self._open_end(left), item)
        self._resized(1)

    def pop(self, left: bool) -> bytes:
        """The list must not be empty."""
        chunks = self._chunks
        end = self._small_end(left)
        data = chunks.data(end)
        count = chunks.count(end)
        if count <= 1:
            chunks.remove(end)
            item = data if count == BARE else item_at(data, 0)
        elif left:
            start, stop = bounds(data, 0)
            item = data[start:stop]
            chunks.put(end, data[stop:], count - 1)
        else:
            last = skip(data, 0, count - 1)
            item = item_at(data, last)
            chunks.put(end, data[:last], count - 1)
        self._resized(-1)
        return item

    def drop(self, number: i64, left: bool) -> None:
        """Discard `number` items from one end. The list must have that many."""
        chunks = self._chunks
        remaining = number
        while remaining:
            end = self._small_end(left) if remaining < _END_ITEMS else chunks.nth(0, left)
            count = chunks.items_in(end)
            if count <= remaining:
                chunks.remove(end)
                remaining -= count
            else:
                data = chunks.data(end)
                cut = skip(data, 0, remaining if left else count - remaining)
                chunks.put(end, data[cut:] if left else data[:cut], count - remaining)
                remaining = 0
        self._resized(-number)

    # By position, which must be in range

    def item(self, position: i64) -> bytes:
        index, ordinal = self._locate(position)
        data = self._chunks.data(index)
        if self._chunks.count(index) == BARE:
            return data
        return item_at(data, skip(data, 0, ordinal))

    def replace(self, position: i64, item: bytes) -> None:
        chunks = self._chunks
        index, ordinal = self._locate(position)
        data = chunks.data(index)
        count = chunks.count(index)
        if count == BARE and len(item) >= LONG_ITEM:
            chunks.put(index, item, BARE)
        elif count != BARE and len(item) < LONG_ITEM and len(data) <= CHUNK_BYTES:
            at = skip(data, 0, ordinal)
            chunks.put(index, splice(data, at, skip(data, at), item), count)
        else:
            index = chunks.split(index, ordinal)
            chunks.split(index, 1)
            chunks.remove(index)
            chunks.insert_and_join(index, item)
        self._resized(0)

    def insert(self, position: i64, item: bytes) -> None:
        """`position` may also be the list's size."""
        if position == self._size:
            self.push(item, False)
            return
        index, ordinal = self._locate(position)
        self._chunks.insert_and_join(self._chunks.split(index, ordinal), item)
        self._resized(1)

    def items(self, start: i64, stop: i64) -> list[bytes]:
        if start >= stop:
            return []
        index, ordinal = self._locate(start)
        end = ordinal + stop - start
        items: list[bytes] = []
        while len(items) < end:
            index = self.chunk(index, items)
        return items[ordinal:end]

    def write_range(self, out: BytesWriter, start: i64, stop: i64) -> None:
        """Append the items of a half-open range as RESP bulk strings."""
        if start >= stop:
            return
        chunks = self._chunks
        index, ordinal = self._locate(start)
        remaining = stop - start
        while remaining:
            data = chunks.data(index)
            number = min(chunks.items_in(index) - ordinal, remaining)
            if chunks.count(index) == BARE:
                write_bulk(out, data)
            else:
                write_as_bulks(out, data, skip(data, 0, ordinal), number)
            remaining -= number
            index += 1
            ordinal = 0

    def chunk(self, cursor: i64, out: list[bytes]) -> i64:
        chunks = self._chunks
        items: i64 = 0
        size: i64 = 0
        while cursor < chunks.length and items < CHUNK_ITEMS and size < LISTED_BYTES:
            data = chunks.data(cursor)
            if chunks.count(cursor) == BARE:
                out.append(data)
            else:
                out.extend(unpack(data))
            items += chunks.items_in(cursor)
            size += len(data)
            cursor += 1
        return cursor if cursor < chunks.length else i64(0)

    # By content

    def positions(self, item: bytes, left: bool, most: int, reach: int) -> list[int]:
        """The positions of the first `most` copies of `item` within `reach` items of one end."""
        found: list[int] = []
        ordinals: list[int] = []
        passed: i64 = 0
        for nth in range(self._chunks.length):
            index = self._chunks.nth(nth, left)
            count = self._chunks.items_in(index)
            if self._match(index, item, left, ordinals):
                for ordinal in ordinals:
                    distance = passed + (ordinal if left else count - 1 - ordinal)
                    if len(found) < most and int(distance) < reach:
                        found.append(distance if left else self._size - 1 - distance)
            passed += count
            if len(found) >= most or int(passed) >= reach:
                break
        return found

    def remove(self, item: bytes, left: bool, most: int) -> i64:
        """Remove the first `most` copies of `item` from one end, and say how many went."""
        chunks = self._chunks
        ordinals: list[int] = []
        removed = 0
        seen: i64 = 0
        kept: i64 = 0
        while seen < chunks.length and removed < most:
            index = chunks.nth(seen, left)
            seen += 1
            if self._match(index, item, left, ordinals):
                doomed = ordinals[: most - removed]
                removed += len(doomed)
                if len(doomed) == chunks.items_in(index):
                    continue
                if not left:
                    doomed.reverse()
                rest = without_items(chunks.data(index), doomed)
                chunks.put(index, rest, chunks.count(index) - len(doomed))
            if not removed:
                kept += 1
            elif not kept or not chunks.absorb(chunks.nth(kept - 1, left), index):
                chunks.copy_chunk(index, chunks.nth(kept, left))
                kept += 1
        if removed:
            chunks.remove(kept if left else chunks.length - seen, seen - kept)
            self._resized(-removed)
        return removed

    # Chunks

    def _locate(self, position: i64) -> tuple[i64, i64]:
        """The index of an item's chunk, and how many items come before it in that chunk."""
        left = position * 2 < self._size
        distance = position if left else self._size - 1 - position
        nth, distance = self._chunks.seek(distance, left)
        index = self._chunks.nth(nth, left)
        return index, distance if left else self._chunks.items_in(index) - 1 - distance

    def _match(self, index: i64, item: bytes, left: bool, ordinals: list[int]) -> bool:
        """Fill `ordinals` with the places of `item` in a chunk, from one end. False if none."""
        if len(ordinals):
            ordinals.clear()
        data = self._chunks.data(index)
        count = self._chunks.count(index)
        if count == BARE and data == item:
            ordinals.append(0)
        size: i64 = len(item)
        at: i64 = 0
        for ordinal in range(count):
            start, at = bounds(data, at)
            if at - start == size and equal_at(data, start, item):
                ordinals.append(ordinal)
        if not left and len(ordinals) > 1:
            ordinals.reverse()
        return len(ordinals) > 0

    def _is_small(self, count: i64, size: i64) -> bool:
        """Whether a chunk is cheap enough to rebuild for every push and pop."""
        if self._chunks.length == 1:
            return count <= _ONLY_CHUNK_ITEMS and size <= _ONLY_CHUNK_BYTES
        return count <= _END_ITEMS and size <= _END_BYTES

    def _has_room_at_end(self, end: i64, item: bytes) -> bool:
        count = self._chunks.count(end)
        if count == BARE or len(item) >= LONG_ITEM:
            return False
        return self._is_small(count + 1, self._chunks.size(end) + len(item) + 1)

    def _open_end(self, left: bool) -> i64:
        """Return the index for a new chunk at one end, after merging the chunks behind it."""
        chunks = self._chunks
        # The outermost chunk is not merged, or alternating pushes and pops would merge and split it
        # each time.
        chunks.join(i64(1) if left else chunks.length - 3)
        return i64(0) if left else chunks.length

    def _push_chunk(self, items: list[bytes], start: i64, left: bool) -> i64:
        """Push as many items as fit in one chunk. Returns the index of the first that did not."""
        stop = start
        size: i64 = 0
        while stop < min(start + CHUNK_ITEMS, i64(len(items))) and len(items[stop]) < LONG_ITEM:
            size += packed_size(items[stop])
            if size > CHUNK_BYTES:
                break
            stop += 1
        if stop == start:
            self.push(items[start], left)
            return start + 1
        out = BytesWriter()
        for at in range(start, stop):
            write_item(out, items[start + stop - 1 - at if left else at])
        self._chunks.insert(self._open_end(left), out.getvalue(), stop - start)
        self._resized(stop - start)
        return stop

    def _fill_last_chunk(self, packed: bytes, start: i64, first_size: i64) -> i64:
        """Push the items from `start` on that fit in one chunk, and return where they end.

        That is the last chunk if the first item fits there, or else a new one.
        """
        chunks = self._chunks
        last = chunks.length - 1
        held = chunks.count(last) if last >= 0 else i64(BARE)
        data = chunks.data(last) if BARE < held < CHUNK_ITEMS else b""
        if len(data) == 0 or len(data) + first_size > CHUNK_BYTES:
            held = 0
            data = b""
        limit: i64 = start + CHUNK_BYTES - len(data)
        count = held
        at = start
        while at < len(packed) and count < CHUNK_ITEMS:
            item_start, end = bounds(packed, at)
            if end > limit or end - item_start >= LONG_ITEM:
                break
            at = end
            count += 1
        added = packed if at - start == len(packed) else packed[start:at]
        if held:
            chunks.put(last, data + added, count)
        else:
            chunks.insert(chunks.length, added, count)
        self._resized(count - held)
        return at

    def _small_end(self, left: bool) -> i64:
        """The index of the chunk at one end. If that is large, a small one is split off first."""
        end = self._chunks.nth(0, left)
        count = self._chunks.count(end)
        if count <= 1:
            return end
        size: i64 = self._chunks.size(end)
        if self._is_small(count, size):
            return end
        number = min(i64(_END_ITEMS), max(count * _END_BYTES // size, i64(1)))
        self._chunks.split(end, number if left else count - number)
        return self._chunks.nth(0, left)

    def _resized(self, change: i64) -> None:
        """Update the size and the encoding.

        As in Redis, it is a listpack again at half the limit.
        """
        self._size += change
        if change >= 0 and not self._large:
            self._large = self._exceeds_limit(1)
        elif change <= 0 and self._large:
            self._large = self._exceeds_limit(2)

    def _exceeds_limit(self, scale: i64) -> bool:
        limit = self.limits.list_size
        listpack_bytes = (self._chunks.total_bytes + self._size + 7) * scale
        if limit < 0:
            return listpack_bytes > i64(2048) << min(-limit, i64(5))
        return listpack_bytes > 8192 or self._size * scale > max(limit, i64(1))


def find_list(db: Database, key: bytes) -> List | None:
    content = db.find(key, LIST)
    if content is None:
        return None
    return List(db.limits, content) if isinstance(content, bytes) else cast(List, content)


def list_or_new(db: Database, key: bytes) -> List:
    items = find_list(db, key)
    return List(db.limits) if items is None else items
