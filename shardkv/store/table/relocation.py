"""Replacing small objects with copies, so that the arenas which they alone kept alive can go."""

from typing import Any, Final

from librt.strings import BytesWriter
from mypy_extensions import i64

_STEP: Final = 256
_LONGEST_IN_ARENA: Final = 479  # with its header, 512 bytes
_scratch: Final = BytesWriter()


def relocate(items: list[Any], start: i64, originals: list[bytes]) -> i64:
    """Copy some of the bytes in a list. Gives where to go on, or 0 at the end.

    The originals must be kept to the end, or the next copies would take their places.
    """
    end = min(start + _STEP, i64(len(items)))
    for at in range(start, end):
        item = items[at]
        if isinstance(item, bytes) and 1 < len(item) <= _LONGEST_IN_ARENA:
            originals.append(item)
            _scratch.truncate(0)
            _scratch.write(item)
            items[at] = _scratch.getvalue()
    return end if end < len(items) else i64(0)
