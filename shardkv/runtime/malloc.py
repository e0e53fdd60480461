"""Controls when glibc returns free memory to the kernel.

By default `free` returns the pages of large buffers that are needed again at once, and may stall
while it returns gigabytes in one call. So automatic trimming is turned off, and the server trims in
steps. Objects under 512 bytes are not concerned: Python's own allocator holds them, and returns a
megabyte at a time.
"""

import ctypes
import mmap
import resource
from collections.abc import Iterator

import trio

from shardkv.engine.stats.resident import resident_bytes
from shardkv.runtime.slices import in_slices

TRIM_PERIOD = 1.0  # seconds
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # mallopt's parameter numbers.
_NEVER = -1
_SLICE_SECONDS = 0.001
_KEPT_WHEN_IDLE = 4 << 20
_KEPT_WHEN_BUSY = 48 << 20
_LARGEST_ON_HEAP = 4 << 20
_USUAL_PAD = 1 << 17
_LARGEST_PAD = 2**31 - 1
_TRIM_STEP = 16 << 20
_BLOCK_SIZES = tuple(1 << bits for bits in range(20, 12, -1))

_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "mallopt")  # musl returns memory as it is freed
_libc.malloc.restype = _libc.sbrk.restype = ctypes.c_size_t


def keep_free_memory() -> None:
    if _IS_GLIBC:
        _libc.mallopt(_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
        _libc.mallopt(_TRIM_THRESHOLD, _NEVER)


class HeapTrimmer:
    """Returns the memory that clients' buffers have left free. Call `trim` every TRIM_PERIOD."""

    def __init__(self) -> None:
        self._least_overhead = resident_bytes()  # What the process takes beyond its data.
        self._was_busy = True

    async def trim(self, idle_seconds: float, data_size: int) -> None:
        if not _IS_GLIBC:
            return
        is_idle = idle_seconds > TRIM_PERIOD
        await _trim_top(_KEPT_WHEN_IDLE if is_idle else _KEPT_WHEN_BUSY)
        if is_idle and self._was_busy:
            if resident_bytes() - data_size > self._least_overhead + _KEPT_WHEN_BUSY:
                await in_slices(release_free_memory(), _SLICE_SECONDS)
                self._least_overhead = resident_bytes() - data_size
            self._least_overhead = min(self._least_overhead, resident_bytes() - data_size)
        self._was_busy = not is_idle


async def _trim_top(kept: int) -> None:
    """`malloc_trim` is not used, because it would search the whole heap."""
    # glibc does not say cheaply how much is free at the top. So start from the most that it could
    # be, and lower the amount to keep by one step at a time.
    for pad in reversed(range(kept, min(_peak_size(), _LARGEST_PAD), _TRIM_STEP)):
        if _trim_to(pad):
            await trio.lowlevel.checkpoint()


def _trim_to(pad: int) -> bool:
    block = _libc.malloc(ctypes.c_size_t(_USUAL_PAD))  # Only freeing a large block trims.
    end = _heap_end()
    _libc.mallopt(_TOP_PAD, pad)
    _libc.mallopt(_TRIM_THRESHOLD, pad)
    _libc.free(ctypes.c_void_p(block))
    _libc.mallopt(_TRIM_THRESHOLD, _NEVER)
    _libc.mallopt(_TOP_PAD, _USUAL_PAD)
    return _heap_end() != end


def release_free_memory() -> Iterator[None]:
    """Return the free memory in the middle of malloc's heap to the kernel, yielding at each step.

    It allocates blocks until one lies beyond the heap's former end, which means that no free block
    of that size is left. It discards their pages, and then frees them again. The end is read only
    once for each size, since the clients that are served between the steps grow the heap too.
    """
    most = _peak_size()
    taken: list[int] = []
    for size in _BLOCK_SIZES if _IS_GLIBC else ():
        end, has_grown = _heap_end(), False
        while most > 0 and not has_grown:
            block = _libc.malloc(ctypes.c_size_t(size))
            has_grown = not block or block + size > end
            if block:
                taken.append(block)
                discard_pages(block, size)
                most -= size
            yield
    for block in taken:
        _libc.free(ctypes.c_void_p(block))
        yield


def discard_pages(block: int, size: int) -> None:
    """Give the kernel the pages that lie wholly in a block. They then read as zeros."""
    first = -(-block // mmap.PAGESIZE) * mmap.PAGESIZE
    whole_pages = (block + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
    if whole_pages > 0:
        _libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(whole_pages), mmap.MADV_DONTNEED)


def _heap_end() -> int:
    return int(_libc.sbrk(ctypes.c_ssize_t(0)))


def _peak_size() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
