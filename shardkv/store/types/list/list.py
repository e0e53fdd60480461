"""Lists, as a sequence of immutable pieces.

Pushes and pops rebuild a small piece at the end; further in, pieces are joined.
"""

from typing import Final, cast, final

from librt.strings import BytesWriter
from mypy_extensions import i64, mypyc_attr

from shardkv.protocol.compare import equal_at
from shardkv.protocol.reply import write_bulk
from shardkv.store.database import Database
from shardkv.store.limits import Limits
from shardkv.store.types.list.chunk_ring import BARE, LONG_ITEM, PIECE_BYTES, PIECE_ITEMS, ChunkRing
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

_FEW: Final = 8  # beyond so many items, a piece of their own beats an edit for each
_END_ITEMS: Final = 16
_END_BYTES: Final = 472  # Python's quick allocator serves up to 512, with the header
_ONLY_PIECE_ITEMS: Final = 64  # a second piece costs a ring, so the first grows further
_ONLY_PIECE_BYTES: Final = 1024
_CHUNK_BYTES: Final = 65536
_SHRED_PIECES: Final = 512
_OVERHEAD: Final = 176


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class List(Value):
    def __init__(self, limits: Limits, packed: bytes = b"") -> None:
        super().__init__(LIST, limits)
        self._size = count_items(packed)
        self._pieces = ChunkRing()
        self._large = False  # Redis would hold it as a quicklist
        if self._size:
            self._pieces.insert(0, packed, self._size)

    def size(self) -> i64:
        return self._size

    def footprint(self) -> i64:
        return _OVERHEAD + self._pieces.footprint()

    def clone(self) -> "List":
        twin = List(self.limits)
        twin._size = self._size
        twin._pieces = self._pieces.copy()
        twin._large = self._large
        return twin

    def encoding(self) -> bytes:
        return b"quicklist" if self._large else b"listpack"

    def inline(self) -> bytes | None:
        pieces = self._pieces
        if self._large or pieces.length != 1 or pieces.count(0) == BARE:
            return None
        return pieces.data(0)

    def free_part(self) -> bool:
        pieces = self._pieces
        pieces.remove(0, min(pieces.length, i64(_SHRED_PIECES)))
        return pieces.length == 0

    # The ends

    def push_all(self, items: list[bytes], start: i64, left: bool) -> None:
        """Push those from `start` on."""
        while len(items) - start > _FEW:
            start = self._push_piece(items, start, left)
        for at in range(start, i64(len(items))):
            self.push(items[at], left)

    def push(self, item: bytes, left: bool) -> None:
        pieces = self._pieces
        end = pieces.nth(0, left)
        if pieces.length and self._has_room_at_end(end, item):
            data = pieces.data(end)
            at = i64(0) if left else i64(len(data))
            pieces.put(end, splice(data, at, at, item), pieces.count(end) + 1)
        else:
            pieces.insert_item(self._open_end(left), item)
        self._resized(1)

    def pop(self, left: bool) -> bytes:
        """The list must not be empty."""
        pieces = self._pieces
        end = self._small_end(left)
        data = pieces.data(end)
        count = pieces.count(end)
        if count <= 1:
            pieces.remove(end)
            item = data if count == BARE else item_at(data, 0)
        elif left:
            start, stop = bounds(data, 0)
            item = data[start:stop]
            pieces.put(end, data[stop:], count - 1)
        else:
            last = skip(data, 0, count - 1)
            item = item_at(data, last)
            pieces.put(end, data[:last], count - 1)
        self._resized(-1)
        return item

    def drop(self, number: i64, left: bool) -> None:
        """Discard so many items, of which there must be enough, from one end."""
        pieces = self._pieces
        remaining = number
        while remaining:
            end = self._small_end(left) if remaining < _END_ITEMS else pieces.nth(0, left)
            count = pieces.items_in(end)
            if count <= remaining:
                pieces.remove(end)
                remaining -= count
            else:
                data = pieces.data(end)
                cut = skip(data, 0, remaining if left else count - remaining)
                pieces.put(end, data[cut:] if left else data[:cut], count - remaining)
                remaining = 0
        self._resized(-number)

    # By position, which must be in range

    def item(self, position: i64) -> bytes:
        index, ordinal = self._locate(position)
        data = self._pieces.data(index)
        if self._pieces.count(index) == BARE:
            return data
        return item_at(data, skip(data, 0, ordinal))

    def replace(self, position: i64, item: bytes) -> None:
        pieces = self._pieces
        index, ordinal = self._locate(position)
        data = pieces.data(index)
        count = pieces.count(index)
        if count == BARE and len(item) >= LONG_ITEM:
            pieces.put(index, item, BARE)
        elif count != BARE and len(item) < LONG_ITEM and len(data) <= PIECE_BYTES:
            at = skip(data, 0, ordinal)
            pieces.put(index, splice(data, at, skip(data, at), item), count)
        else:
            index = pieces.split(index, ordinal)
            pieces.split(index, 1)
            pieces.remove(index)
            pieces.insert_and_join(index, item)
        self._resized(0)

    def insert(self, position: i64, item: bytes) -> None:
        """`position` may also be the list's size."""
        if position == self._size:
            self.push(item, False)
            return
        index, ordinal = self._locate(position)
        self._pieces.insert_and_join(self._pieces.split(index, ordinal), item)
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
        pieces = self._pieces
        index, ordinal = self._locate(start)
        remaining = stop - start
        while remaining:
            data = pieces.data(index)
            number = min(pieces.items_in(index) - ordinal, remaining)
            if pieces.count(index) == BARE:
                write_bulk(out, data)
            else:
                write_as_bulks(out, data, skip(data, 0, ordinal), number)
            remaining -= number
            index += 1
            ordinal = 0

    def chunk(self, cursor: i64, out: list[bytes]) -> i64:
        pieces = self._pieces
        items: i64 = 0
        size: i64 = 0
        while cursor < pieces.length and items < PIECE_ITEMS and size < _CHUNK_BYTES:
            data = pieces.data(cursor)
            if pieces.count(cursor) == BARE:
                out.append(data)
            else:
                out.extend(unpack(data))
            items += pieces.items_in(cursor)
            size += len(data)
            cursor += 1
        return cursor if cursor < pieces.length else i64(0)

    # By content

    def positions(self, item: bytes, left: bool, most: int, reach: int) -> list[int]:
        """Where the first `most` copies of `item` are, among `reach` items from one end."""
        found: list[int] = []
        ordinals: list[int] = []
        passed: i64 = 0
        for nth in range(self._pieces.length):
            index = self._pieces.nth(nth, left)
            count = self._pieces.items_in(index)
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
        pieces = self._pieces
        ordinals: list[int] = []
        removed = 0
        seen: i64 = 0
        kept: i64 = 0
        while seen < pieces.length and removed < most:
            index = pieces.nth(seen, left)
            seen += 1
            if self._match(index, item, left, ordinals):
                doomed = ordinals[: most - removed]
                removed += len(doomed)
                if len(doomed) == pieces.items_in(index):
                    continue
                if not left:
                    doomed.reverse()
                rest = without_items(pieces.data(index), doomed)
                pieces.put(index, rest, pieces.count(index) - len(doomed))
            if not removed:
                kept += 1
            elif not kept or not pieces.absorb(pieces.nth(kept - 1, left), index):
                pieces.put(pieces.nth(kept, left), pieces.data(index), pieces.count(index))
                kept += 1
        if removed:
            pieces.remove(kept if left else pieces.length - seen, seen - kept)
            self._resized(-removed)
        return removed

    # Pieces

    def _locate(self, position: i64) -> tuple[i64, i64]:
        """The index of an item's piece, and how many items come before it there."""
        left = position * 2 < self._size
        distance = position if left else self._size - 1 - position
        nth, distance = self._pieces.seek(distance, left)
        index = self._pieces.nth(nth, left)
        return index, distance if left else self._pieces.items_in(index) - 1 - distance

    def _match(self, index: i64, item: bytes, left: bool, ordinals: list[int]) -> bool:
        """Set `ordinals` to where `item` is in a piece, as met from one end. False if nowhere."""
        if len(ordinals):
            ordinals.clear()
        data = self._pieces.data(index)
        count = self._pieces.count(index)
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
        """Whether a piece is cheap enough to rebuild for every push and pop."""
        if self._pieces.length == 1:
            return count <= _ONLY_PIECE_ITEMS and size <= _ONLY_PIECE_BYTES
        return count <= _END_ITEMS and size <= _END_BYTES

    def _has_room_at_end(self, end: i64, item: bytes) -> bool:
        count = self._pieces.count(end)
        if count == BARE or len(item) >= LONG_ITEM:
            return False
        return self._is_small(count + 1, len(self._pieces.data(end)) + len(item) + 1)

    def _open_end(self, left: bool) -> i64:
        """The index for a new piece at one end."""
        pieces = self._pieces
        # The outermost piece stays apart, lest a push and a pop join and split it by turns.
        pieces.join(i64(1) if left else pieces.length - 3)
        return i64(0) if left else pieces.length

    def _push_piece(self, items: list[bytes], start: i64, left: bool) -> i64:
        """Push as many items as make one piece. Returns where the rest start."""
        stop = start
        size: i64 = 0
        while stop < min(start + PIECE_ITEMS, i64(len(items))) and len(items[stop]) < LONG_ITEM:
            size += packed_size(items[stop])
            if size > PIECE_BYTES:
                break
            stop += 1
        if stop == start:
            self.push(items[start], left)
            return start + 1
        out = BytesWriter()
        for at in range(start, stop):
            write_item(out, items[start + stop - 1 - at if left else at])
        self._pieces.insert(self._open_end(left), out.getvalue(), stop - start)
        self._resized(stop - start)
        return stop

    def _small_end(self, left: bool) -> i64:
        """The index of the piece at one end, which is first split off if it is large."""
        end = self._pieces.nth(0, left)
        count = self._pieces.count(end)
        if count <= 1:
            return end
        size: i64 = len(self._pieces.data(end))
        if self._is_small(count, size):
            return end
        number = min(i64(_END_ITEMS), max(count * _END_BYTES // size, i64(1)))
        self._pieces.split(end, number if left else count - number)
        return self._pieces.nth(0, left)

    def _resized(self, change: i64) -> None:
        """Keep the size, and the encoding: a list is small again at half the limit."""
        self._size += change
        if change >= 0 and not self._large:
            self._large = self._exceeds_limit(1)
        elif change <= 0 and self._large:
            self._large = self._exceeds_limit(2)

    def _exceeds_limit(self, scale: i64) -> bool:
        limit = self.limits.list_size
        listpack_bytes = (self._pieces.total_bytes + self._size + 7) * scale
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
