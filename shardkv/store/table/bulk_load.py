"""Builds a table from all its keys at once, where each `put` would copy a bucket."""

from librt.strings import BytesWriter, write_i64_le
from librt.vecs import vec
from mypy_extensions import i64

from shardkv.protocol.spans import write_span
from shardkv.store.table.bucket import KEY_IN_SLOT, SIZE_SHIFT
from shardkv.store.table.hashing import hash_of
from shardkv.store.table.table import Table, identity_of
from shardkv.store.types.packed import bounds, write_item


def table_of(records: bytes, count: i64, width: i64, room: i64 = 0) -> Table:
    """Build a table with room for at least `room` keys from `count` records.

    Each record is `width` bytes of content, then its key as a packed item. Keys are distinct.
    """
    table = Table()
    table.reserve(max(count, room))
    # Each bucket's records form a linked list, latest first. Record numbers start at 1.
    latest = vec[i64]([0] * table.bucket_count())
    earlier = vec[i64]([0] * (count + 1))
    offsets = earlier[:]
    headers = earlier[:]
    long_keys: list[int] = []
    at: i64 = 0
    for number in range(i64(1), count + 1):
        start, end = bounds(records, at + width)
        code = hash_of(records, start, end - start)
        identity = identity_of(code, end - start)
        if identity & KEY_IN_SLOT:
            long_keys.append(at)
        else:
            index = table.bucket_of(code)
            earlier[number] = latest[index]
            latest[index] = number
            offsets[number] = at
            headers[number] = identity | (end - start + width) << SIZE_SHIFT
        at = end

    out = BytesWriter()
    chain = earlier[:]
    for index in range(table.bucket_count()):
        out.truncate(0)
        length: i64 = 0
        number = latest[index]
        while number:
            write_i64_le(out, headers[number])
            chain[length] = offsets[number]
            length += 1
            number = earlier[number]
        for place in range(length - 1, -1, -1):
            at = chain[place]
            start, end = bounds(records, at + width)
            write_span(out, records, start, end)
            write_span(out, records, at, at + width)
        table.adopt(index, out.getvalue(), length)

    for at in long_keys:
        start, end = bounds(records, at + width)
        table.put(records[start:end], records[at : at + width])
    return table


def table_of_keys(keys: list[bytes], room: i64 = 0) -> Table:
    """Build a table of distinct keys with no content. Long keys are not copied."""
    out = BytesWriter()
    long_keys: list[bytes] = []
    for key in keys:
        if identity_of(0, len(key)) & KEY_IN_SLOT:
            long_keys.append(key)
        else:
            write_item(out, key)
    count: i64 = len(keys)
    table = table_of(out.getvalue(), count - len(long_keys), 0, max(count, room))
    for key in long_keys:
        table.put(key, b"")
    return table
