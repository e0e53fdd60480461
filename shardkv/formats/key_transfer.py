"""Keys on their way to another worker, as bytes that the supervisor passes on unopened."""

from typing import Final

from librt.strings import BytesWriter, read_i64_le, write_i64_le
from mypy_extensions import i64, u8

from shardkv.formats.rdb.dump import dump_value, restore_value
from shardkv.store.database import Database
from shardkv.store.prefetch import AHEAD, prefetch_buckets
from shardkv.store.types.packed import bounds, write_item
from shardkv.store.value import Entry

_PARCEL_SIZE: Final = 1 << 18
_DUMPED: Final = 0x80  # with the kind: the content is a DUMP payload


def pack_entry(entry: Entry) -> bytes:
    out = BytesWriter()
    _write(out, entry)
    return out.getvalue()


def pack_some(db: Database, cursor: i64) -> tuple[bytes, i64]:
    """One parcel of a db that does not change meanwhile. The cursor is 0 at either end."""
    out = BytesWriter()
    while cursor < db.table.bucket_count():
        if len(out) >= _PARCEL_SIZE:
            return out.getvalue(), cursor
        prefetch_buckets(db.table, cursor)
        for entry in db.entries(cursor, AHEAD):
            _write(out, entry)
        cursor += AHEAD
    return out.getvalue(), 0


def unpack_keys(packed_keys: bytes) -> list[Entry]:
    entries: list[Entry] = []
    at: i64 = 0
    while at < len(packed_keys):
        start, at = bounds(packed_keys, at)
        key = packed_keys[start:at]
        kind: i64 = packed_keys[at]
        deadline = read_i64_le(packed_keys, at + 1)
        start = at + 17
        at = start + read_i64_le(packed_keys, at + 9)
        data = packed_keys[start:at]
        content = restore_value(data)[1] if kind & _DUMPED else data
        entries.append(Entry(key, kind & ~_DUMPED, content, deadline))
    return entries


def _write(out: BytesWriter, entry: Entry) -> None:
    content = entry.content
    write_item(out, entry.key)
    if isinstance(content, bytes):
        out.append(u8(entry.kind))
    else:
        out.append(u8(entry.kind | _DUMPED))
        content = dump_value(entry.kind, content)
    write_i64_le(out, entry.deadline)
    write_i64_le(out, len(content))
    out.write(content)
