"""Gives the kernel the free pools of Python's allocator.

Python unmaps an arena of 1 MB only when all its 64 pools are free, so one object that cannot be
moved keeps the rest resident. Such pools are *parked*: all their blocks are allocated, and their
pages are discarded. The allocator does not look at a full pool until one of its blocks is freed,
so even the pool's header can go, provided that it is put back first.

A pool is recognised by its blocks coming at exactly the addresses that CPython 3.10 and later give
them. Under any other allocator none is found, and nothing is parked.
"""

import ctypes
from array import array
from collections.abc import Iterator

from shardkv.engine.stats.resident import resident_bytes
from shardkv.runtime.malloc import discard_pages

_POOL = 1 << 14
_HEADER = 48
_BLOCK = 512
_OFFSETS = range(_HEADER, _POOL - _BLOCK + 1, _BLOCK)
_BLOCKS_PER_STEP = 256
_POOLS_PER_BATCH = 32
_FRUITLESS_BATCHES = 4  # More than an arena, since the newest one has pools that were never used.
_MOST_STRAYS = 8192

_allocate = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(
    ("PyObject_Malloc", ctypes.pythonapi)
)
_free = ctypes.PYFUNCTYPE(None, ctypes.c_size_t)(("PyObject_Free", ctypes.pythonapi))


class FreePools:
    def __init__(self) -> None:
        # Each parked pool's address and header. Objects for these would occupy the free pools.
        self._parked = bytearray()

    def park(self) -> Iterator[None]:
        """Go on until that no longer makes the process smaller.

        It must be run to its end, or blocks stay allocated.
        """
        strays = array("Q")
        fruitless = 0
        while fruitless < _FRUITLESS_BATCHES and len(strays) < _MOST_STRAYS:
            before = resident_bytes()
            for _ in range(_POOLS_PER_BATCH):
                self._park_one(strays)
                yield
            fruitless = 0 if resident_bytes() < before - _POOL * 4 else fruitless + 1
        while strays:
            for block in strays[-256:]:
                _free(block)
            del strays[-256:]
            yield

    def unpark(self) -> Iterator[None]:
        """Free the pools, oldest first, for as long as the caller goes on.

        They become resident again, unless that leaves their whole arena free.
        """
        while self._parked:
            record = bytes(self._parked[: 8 + _HEADER])
            del self._parked[: 8 + _HEADER]
            pool = int.from_bytes(record[:8])
            ctypes.memmove(pool, record[8:], _HEADER)
            for offset in _OFFSETS:
                _free(pool + offset)
            yield

    def _park_one(self, strays: "array[int]") -> None:
        """Blocks of pools that also hold something else are appended to `strays`."""
        pool = 0
        blocks: list[int] = []
        for _ in range(_BLOCKS_PER_STEP):
            block = _allocate(_BLOCK)
            if block & -_POOL != pool:
                strays.extend(blocks)
                pool, blocks = block & -_POOL, []
            blocks.append(block)
            if len(blocks) == len(_OFFSETS):
                break
        if sorted(blocks) == [pool + offset for offset in _OFFSETS]:
            self._parked += pool.to_bytes(8) + ctypes.string_at(pool, _HEADER)
            discard_pages(pool, _POOL)
        else:
            strays.extend(blocks)
