"""The listpacks in which Redis keeps a stream's entries.

A node starts with its counts of live and deleted entries, its usual field names after their
count, and a zero. Each entry is its flags, its id as two offsets from the node's base id, its
values (or a count, then names and values), and the number of items that all this took.
"""

from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64, u64

from shardkv.formats.rdb.encoding import read_string
from shardkv.formats.rdb.listpack import ListpackReader, ListpackWriter
from shardkv.formats.source import Source
from shardkv.protocol.numbers import INT64_MAX
from shardkv.store.types.stream.entries import ChunkWriter, Entries, EntryCursor
from shardkv.store.types.stream.id import RAW_ID_SIZE, U64_MAX, StreamId, before, raw_id_at

_DELETED: Final = 1
_USUAL_NAMES: Final = 2
# Reading repeats a node's field names for each entry, so this bounds the growth. Redis's nodes, of
# 100 entries, stay below it.
_MOST_EXPANSION: Final = 128
_SMALL: Final = 1 << 61  # Two numbers below this can be added without overflow.


def read_node(source: Source, entries: Entries) -> None:
    """Add the live entries of the next node. As in Redis, they stay together in one chunk."""
    raw_base = read_string(source)
    if len(raw_base) != RAW_ID_SIZE:
        raise source.corrupt("a stream node's key is not an id")
    base = raw_id_at(raw_base, 0)
    node = read_string(source)
    items = ListpackReader(source, node, "malformed stream node")
    live = _count(items, node)
    total = live + _count(items, node)
    usual = _count(items, node)
    names = BytesWriter()
    for _name in range(usual):
        items.copy(names)
    if items.integer() != 0:
        raise items.malformed()
    if (len(names) - int(usual)) * int(live) > _MOST_EXPANSION * len(node):
        raise source.corrupt("a stream node shares very long field names among too many entries")
    expected = entries.length + live
    writer = ChunkWriter(entries, names.getvalue())
    for _entry in range(total):
        start = items.taken
        flags = items.integer()
        ms = _shifted(base[0], items.integer())
        entry_id = ms, _shifted(base[1], items.integer())
        named = flags & _USUAL_NAMES == 0
        count = _count(items, node) * 2 if named else usual
        if flags & _DELETED:
            for _item in range(count):
                items.skip()
        elif before(writer.last, entry_id):
            writer.begin(entry_id)
            for _item in range(count):
                items.copy(writer.out)
            writer.end(named)
        else:
            raise source.corrupt("a stream's entries are out of order")
        length = items.taken - start
        if count == 0 or items.integer() != length:
            raise items.malformed()
    writer.finish()
    if items.has_more() or entries.length != expected:
        raise items.malformed()


def _count(items: ListpackReader, node: bytes) -> i64:
    count = items.integer()
    if count < 0 or count > len(node):
        raise items.malformed()
    return count


def pack_node(cursor: EntryCursor, count: i64) -> tuple[StreamId, bytes]:
    """The base id and the listpack for the cursor's next `count` entries."""
    node = ListpackWriter()
    base = cursor.id
    names: list[bytes] = []
    for index in range(count):
        cursor.next()
        items = cursor.items()
        size: i64 = len(items)
        if index == 0:
            base = cursor.id
            names = items[::2]
            node.integer(count)
            node.integer(0)
            node.integer(len(names))
            for name in names:
                node.string(name)
            node.integer(0)
        usual = _has_names(items, names)
        start = node.count
        node.integer(i64(_USUAL_NAMES) if usual else i64(0))
        node.integer(_offset(base[0], cursor.id[0]))
        node.integer(_offset(base[1], cursor.id[1]))
        if not usual:
            node.integer(size >> 1)
        for at in range(size):
            if at & 1 or not usual:
                node.string(items[at])
        node.integer(node.count - start)
    return base, node.finish()


def _has_names(items: list[bytes], names: list[bytes]) -> bool:
    count: i64 = len(names)
    at: i64 = 0
    if i64(len(items)) != count * 2:
        return False
    while at < count and items[at * 2] == names[at]:
        at += 1
    return at == count


# Offsets are signed, and wrap around at 64 bits.


def _shifted(base: u64, offset: i64) -> u64:
    if base < _SMALL and -i64(base) <= offset < _SMALL:
        return u64(i64(base) + offset)
    return u64((int(base) + int(offset)) & U64_MAX)


def _offset(base: u64, number: u64) -> i64:
    if base < _SMALL and number < _SMALL:
        return i64(number) - i64(base)
    offset = (int(number) - int(base)) & U64_MAX
    return offset if offset <= INT64_MAX else offset - U64_MAX - 1
