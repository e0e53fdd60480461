"""Serialises keys that move to another worker. The supervisor relays the bytes without parsing."""

from typing import Final

from librt.strings import BytesWriter, read_i64_le, write_i64_le
from mypy_extensions import i64, u8

from shardkv.formats.rdb.dump import dump_value, restore_value
from shardkv.store.database import Database
from shardkv.store.limits import Limits
from shardkv.store.types.packed import bounds, write_item
from shardkv.store.value import Entry

_BATCH_SIZE: Final = 1 << 18
_DUMPED: Final = 0x80  # This bit in the kind says that the content is a DUMP payload.
EFFECT_OVERHEAD: Final = 128  # Bytes of RESP around a key and its value, at most.


def effects_size_of(db: Database) -> int:
    """About the size of the effects that would fill another db with its keys."""
    return db.plain_size() + (db.size() + 1) * EFFECT_OVERHEAD


def pack_entry(entry: Entry) -> bytes:
    out = BytesWriter()
    _write(out, entry)
    return out.getvalue()


def pack_some(db: Database, cursor: i64) -> tuple[bytes, i64]:
    """Serialise the next batch of a db's keys, and return it with the next cursor.

    The cursor is 0 at the start and at the end. The db must not change between calls.
    """
    out = BytesWriter()
    while True:
        entries, cursor = db.some_entries(cursor)
        for entry in entries:
            _write(out, entry)
        if cursor == 0 or len(out) >= _BATCH_SIZE:
            return out.getvalue(), cursor


def unpack_keys(packed_keys: bytes, limits: Limits) -> list[Entry]:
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
        content = restore_value(data, limits)[1] if kind & _DUMPED else data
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
