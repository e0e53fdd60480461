"""Items laid end to end in one bytes object, each after its length."""

from typing import Final

from librt.strings import BytesWriter, read_i32_le, write_i32_le
from mypy_extensions import i64

from shardkv.protocol.compare import equal_at

_LONG: Final = 255  # in place of a one-byte length: four bytes of length follow
_scratch: Final = BytesWriter()


def write_item(out: BytesWriter, item: bytes) -> None:
    if len(item) < _LONG:
        out.append(len(item))
    else:
        out.append(_LONG)
        write_i32_le(out, len(item))
    out.write(item)


def bounds(packed: bytes, at: i64) -> tuple[i64, i64]:
    """Where the bytes of the item at `at` start and end. The next item is at that end."""
    length: i64 = packed[at]
    if length < _LONG:
        return at + 1, at + 1 + length
    return at + 5, at + 5 + i64(read_i32_le(packed, at + 1))


def item_at(packed: bytes, at: i64) -> bytes:
    start, end = bounds(packed, at)
    return packed[start:end]


def skip(packed: bytes, at: i64, items: i64 = 1) -> i64:
    for _ in range(items):
        at = bounds(packed, at)[1]
    return at


def find_item(packed: bytes, item: bytes, stride: i64 = 1) -> i64:
    """The offset of `item` among every `stride`th item, or -1."""
    at: i64 = 0
    while at < len(packed):
        start, end = bounds(packed, at)
        if end - start == len(item) and equal_at(packed, start, item):
            return at
        at = skip(packed, end, stride - 1)
    return -1


def count_items(packed: bytes) -> i64:
    at: i64 = 0
    count: i64 = 0
    while at < len(packed):
        at = bounds(packed, at)[1]
        count += 1
    return count


def unpack(packed: bytes) -> list[bytes]:
    items: list[bytes] = []
    at: i64 = 0
    while at < len(packed):
        start, at = bounds(packed, at)
        items.append(packed[start:at])
    return items


def pack(items: list[bytes]) -> bytes:
    out = BytesWriter()
    for item in items:
        write_item(out, item)
    return out.getvalue()


def splice(
    packed: bytes, start: i64, end: i64, first: bytes | None = None, second: bytes | None = None
) -> bytes:
    """Replace the items between two offsets with none, one or two others."""
    small = len(packed) + len(first or b"") + len(second or b"") < 65536
    out = _scratch if small else BytesWriter()
    out.truncate(0)
    if start:
        out.write(packed)
        out.truncate(start)
    if first is not None:
        write_item(out, first)
    if second is not None:
        write_item(out, second)
    if end < len(packed):
        out.write(packed[end:])
    return out.getvalue()
