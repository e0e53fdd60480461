"""Splits a bucket as a table grows, and merges two as it shrinks."""

from typing import Final

from librt.strings import BytesWriter, read_i64_le, write_i64_le
from mypy_extensions import i64

from shardkv.store.table.bucket import Cursor, headers_end, payload_size

_staying: Final = BytesWriter()
_leaving: Final = BytesWriter()
_leaves: Final = BytesWriter()  # A byte for each record: 1 if it moves to the new bucket.


def divide(cursor: Cursor, bucket: bytes, bit: i64) -> tuple[bytes, bytes]:
    """Split a bucket into the records whose hash codes lack `bit`, and those that have it.

    `cursor` must be before the bucket's first record.
    """
    _staying.truncate(0)
    _leaving.truncate(0)
    _leaves.truncate(0)
    at: i64 = 0
    while cursor.advance():
        if cursor.hash_has(bit):
            _leaves.append(1)
            write_i64_le(_leaving, read_i64_le(bucket, at))
        else:
            _leaves.append(0)
            write_i64_le(_staying, read_i64_le(bucket, at))
        at += 8
    start = at
    while at:
        at -= 8
        end = start + payload_size(read_i64_le(bucket, at))
        (_leaving if _leaves[at >> 3] else _staying).write(bucket[start:end])
        start = end
    return _staying.getvalue(), _leaving.getvalue()


def unite(outer: bytes, inner: bytes) -> bytes:
    middle = headers_end(outer)
    return outer[:middle] + inner + outer[middle:]
