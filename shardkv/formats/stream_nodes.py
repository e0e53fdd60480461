"""The listpacks in which Redis keeps a stream's entries.

A node starts with its counts of live and deleted entries, its usual field names after their
count, and a zero. Each entry is its flags, its id as two offsets from the node's base id, its
values (or a count, then names and values), and the number of items that all this took.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from shardkv.formats.encoding import read_string
from shardkv.formats.errors import FormatError
from shardkv.formats.listpack import ListpackWriter, parse_listpack
from shardkv.formats.source import Source
from shardkv.protocol.numbers import INT64_MAX, as_int
from shardkv.store.stream_entries import Cursor, Entries
from shardkv.store.stream_id import RAW_ID_SIZE, U64_MAX, StreamId, before, raw_id_at

_DELETED: Final = 1
_USUAL_NAMES: Final = 2
# Names are spelt out for each entry as it is read. Redis's nodes, of 100 entries, stay below this.
_MOST_EXPANSION: Final = 128


@final
class _Items:
    def __init__(self, source: Source, node: bytes) -> None:
        self._source = source
        items = parse_listpack(node)
        if items is None:
            raise self.malformed()
        self._items = items
        self.taken: i64 = 0

    def malformed(self) -> FormatError:
        return self._source.corrupt("malformed stream node")

    def left(self) -> i64:
        return len(self._items) - self.taken

    def take(self, count: i64) -> list[bytes]:
        if count > self.left():
            raise self.malformed()
        self.taken += count
        return self._items[self.taken - count : self.taken]

    def integer(self) -> int:
        number = as_int(self._items[self.taken]) if self.left() else None
        if number is None:
            raise self.malformed()
        self.taken += 1
        return number

    def count(self) -> i64:
        number = self.integer()
        if number < 0 or number > len(self._items):
            raise self.malformed()
        return number


def read_node(source: Source, entries: Entries) -> None:
    """Add the live entries of the next node."""
    raw_base = read_string(source)
    if len(raw_base) != RAW_ID_SIZE:
        raise source.corrupt("a stream node's key is not an id")
    base = raw_id_at(raw_base, 0)
    node = read_string(source)
    items = _Items(source, node)
    live = items.count()
    total = live + items.count()
    names = items.take(items.count())
    if items.integer() != 0:
        raise items.malformed()
    if len(b"".join(names)) * live > _MOST_EXPANSION * len(node):
        raise source.corrupt("a stream node shares very long field names among too many entries")
    expected = entries.length + live
    for _ in range(total):
        start = items.taken
        flags = items.integer()
        ms = _shifted(base[0], items.integer())
        entry_id = ms, _shifted(base[1], items.integer())
        if flags & _USUAL_NAMES:
            pairs = _interleave(names, items.take(len(names)))
        else:
            pairs = items.take(items.count() * 2)
        length = items.taken - start
        if not pairs or items.count() != length:
            raise items.malformed()
        if not flags & _DELETED:
            if not before(entries.top_id(), entry_id):
                raise source.corrupt("a stream's entries are out of order")
            entries.append(entry_id, pairs)
    if items.left() or entries.length != expected:
        raise items.malformed()


def pack_node(cursor: Cursor, count: i64) -> tuple[StreamId, bytes]:
    """The base id and the listpack for the cursor's next `count` entries."""
    node = ListpackWriter()
    base = cursor.id
    names: list[bytes] = []
    for index in range(count):
        cursor.next()
        items = cursor.items()
        if index == 0:
            base = cursor.id
            names = items[::2]
            node.integer(count)
            node.integer(0)
            node.integer(len(names))
            for name in names:
                node.string(name)
            node.integer(0)
        usual = items[::2] == names
        start = node.count
        node.integer(_USUAL_NAMES if usual else 0)
        node.integer(_offset(base[0], cursor.id[0]))
        node.integer(_offset(base[1], cursor.id[1]))
        if not usual:
            node.integer(len(items) // 2)
        for item in items[1::2] if usual else items:
            node.string(item)
        node.integer(node.count - start)
    return base, node.finish()


def _interleave(names: list[bytes], values: list[bytes]) -> list[bytes]:
    pairs: list[bytes] = []
    for index in range(len(names)):
        pairs.append(names[index])
        pairs.append(values[index])
    return pairs


# Offsets are signed, and wrap around at 64 bits.


def _shifted(base: u64, offset: int) -> u64:
    return u64((int(base) + offset) & U64_MAX)


def _offset(base: u64, number: u64) -> i64:
    offset = (int(number) - int(base)) & U64_MAX
    return offset if offset <= INT64_MAX else offset - U64_MAX - 1
