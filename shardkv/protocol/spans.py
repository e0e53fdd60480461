"""Copying part of some bytes without making an object of it."""

from typing import Final

from librt.strings import BytesWriter, read_i64_le, write_i64_le
from mypy_extensions import i64

_COPIED_BY_WORD: Final = 64


def write_span(out: BytesWriter, data: bytes, start: i64, end: i64) -> None:
    """Append `data[start:end]`. A short span is copied by words, which avoids making a slice."""
    if end - start > _COPIED_BY_WORD or end < 8:
        out.write(data[start:end])
        return
    while start + 8 <= end:
        write_i64_le(out, read_i64_le(data, start))
        start += 8
    if start < end:
        size: i64 = len(out)
        write_i64_le(out, read_i64_le(data, end - 8) >> (start + 8 - end) * 8)
        out.truncate(size + end - start)
