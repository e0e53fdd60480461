"""Defragmentation: replaces small bytes objects with copies.

Python returns an arena of memory to the system only when it is empty. Copies fill the holes in some
arenas, so that others can empty.
"""

from typing import Any, Final

from librt.strings import BytesWriter
from mypy_extensions import i64

_STEP: Final = 256
_LONGEST_IN_ARENA: Final = 479  # With its header this is 512 bytes, the most that arenas hold.
_scratch: Final = BytesWriter()


def relocate(items: list[Any], start: i64, originals: list[bytes]) -> i64:
    """Replace some of the bytes in a list. Returns where to continue, or 0 at the end.

    The caller keeps `originals` until the end, or later copies would reuse their memory.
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
