"""Gives glibc's free memory back to the kernel at times of our choosing.

Left to itself, `free` returns the pages of large buffers that are needed again at once, or
gigabytes in one call. Objects under 512 bytes are Python's, which returns a megabyte at a time.
"""

import ctypes
import mmap
import time
from collections.abc import Iterator

TRIM_PERIOD = 1.0  # seconds
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them
_NEVER = -1
_KEPT_WHEN_IDLE = 4 << 20
_KEPT_WHEN_BUSY = 48 << 20
_LARGEST_ON_HEAP = 4 << 20
_BLOCK_SIZES = (1 << 20, 1 << 17, 1 << 14)

_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "mallopt")  # musl returns memory as it is freed
_libc.malloc.restype = _libc.sbrk.restype = ctypes.c_size_t


def keep_free_memory() -> None:
    if _IS_GLIBC:
        _libc.mallopt(_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
        _libc.mallopt(_TRIM_THRESHOLD, _NEVER)


def trim_heap(last_served: float) -> None:
    """Return what is free at its top, in one call. `malloc_trim` would search all of it."""
    if _IS_GLIBC:
        is_idle = time.time() - last_served > TRIM_PERIOD
        _libc.mallopt(_TRIM_THRESHOLD, _KEPT_WHEN_IDLE if is_idle else _KEPT_WHEN_BUSY)
        _libc.free(ctypes.c_void_p(_libc.malloc(ctypes.c_size_t(_BLOCK_SIZES[1]))))
        _libc.mallopt(_TRIM_THRESHOLD, _NEVER)


def release_free_memory(most: int) -> Iterator[bool]:
    """Take the free blocks one by one, until the heap has to grow, and discard their pages."""
    taken: list[int] = []
    for size in _BLOCK_SIZES if _IS_GLIBC else ():
        has_grown = False
        while most > 0 and not has_grown:
            end = _libc.sbrk(ctypes.c_ssize_t(0))
            block = _libc.malloc(ctypes.c_size_t(size))
            has_grown = not block or _libc.sbrk(ctypes.c_ssize_t(0)) != end
            if block:
                taken.append(block)
                _discard_pages(block, size)
                most -= size
            yield True
    for block in taken:
        _libc.free(ctypes.c_void_p(block))
        yield True


def _discard_pages(block: int, size: int) -> None:
    first = -(-block // mmap.PAGESIZE) * mmap.PAGESIZE
    whole_pages = (block + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(whole_pages), mmap.MADV_DONTNEED)
