"""Making the process smaller, in slices, after its data has shrunk.

A run packs the stored objects together (store/defrag/), and gives the kernel what that has emptied.
It costs time in proportion to the data, so it starts only when *waste*, the resident memory beyond
the data, has grown by a good share of the data. Waste that a run cannot remove starts no other.
"""

import time
from collections.abc import Callable, Iterator

from shardkv.engine.stats.resident import resident_bytes
from shardkv.runtime.free_pools import FreePools
from shardkv.runtime.malloc import release_free_memory
from shardkv.store.defrag.regions import ARENAS, HEAP, POOLS, Space
from shardkv.store.defrag.relocation import Round
from shardkv.store.keyspace import Keyspace

# Shares of the data's peak since the last run.
_HALVED = 0.5  # A run does not wait for the shrinking to end.
_MUCH_SMALLER = 0.75  # A run does not wait for the rest after the last one.
_SMALLER = 0.95

_STILL_SHRINKING = 0.99  # of the size at the previous look
_LEAST_WASTE = 4 << 20
_LEAST_WASTE_UNSHRUNK = 64 << 20  # more than busy clients' buffers leave free
_LEAST_REST = 30.0  # seconds
_REST_PER_SECOND_RUN = 100
_MOST_ROUNDS = 3
_LEAST_GAIN = 1 << 18
_LEAST_HEADROOM = 16 << 20


class Defragmenter:
    def __init__(self, keyspace: Keyspace, clock: Callable[[], float] = time.monotonic) -> None:
        self._keyspace = keyspace
        self._clock = clock
        self._free_pools = FreePools()
        self._peak = 0
        self._last_size = 0
        self._is_shrinking = False
        self._least_waste = self._waste()  # since the last run
        self._rests_until = 0.0

    def note_size(self) -> None:
        self._peak = max(self._peak, self._keyspace.footprint())

    def is_due(self) -> bool:
        """Ask about once a second."""
        used: int = self._keyspace.footprint()
        self._is_shrinking = used < self._last_size * _STILL_SHRINKING
        self._last_size = used
        waste = self._waste()
        self._least_waste = min(self._least_waste, waste)
        new_waste = waste - self._least_waste
        if new_waste < max(_LEAST_WASTE, used // 12):
            return False
        if self._is_shrinking:
            return used < self._peak * _HALVED
        if used < self._peak * _MUCH_SMALLER:
            return True
        if self._clock() < self._rests_until:
            return False
        return used < self._peak * _SMALLER or new_waste > max(_LEAST_WASTE_UNSHRUNK, used // 2)

    def steps(self) -> Iterator[bool]:
        """Run it to its end, or memory stays allocated."""
        began = self._clock()
        self._peak = size = self._keyspace.footprint()
        for _ in self._run():
            yield True
        # What was deleted meanwhile may have left waste that this run has missed.
        self._least_waste = self._waste() - max(size - self._keyspace.footprint(), 0)
        rest = max(_LEAST_REST, (self._clock() - began) * _REST_PER_SECOND_RUN)
        self._rests_until = 0.0 if self._is_shrinking else self._clock() + rest

    def _run(self) -> Iterator[None]:
        # Unparking all could take the process back to its largest size ever.
        yield from _while_not_growing(self._free_pools.unpark())
        yield from self._pack(POOLS)
        yield from self._pack(ARENAS)
        yield from self._free_pools.park()
        yield from self._pack(HEAP)
        yield from release_free_memory()

    def _pack(self, space: Space) -> Iterator[None]:
        """A round can leave sparse regions, whose holes were of the wrong sizes for the copies."""
        for _ in range(_MOST_ROUNDS):
            packing = Round(self._keyspace.in_use, space)
            yield from packing.survey()
            if packing.regions.spare_bytes() < _LEAST_GAIN + self._keyspace.footprint() // 32:
                return
            yield from _while_not_growing(packing.evacuate())
            yield from packing.release()

    def _waste(self) -> int:
        return resident_bytes() - int(self._keyspace.footprint())


def _while_not_growing(steps: Iterator[None]) -> Iterator[None]:
    resident = resident_bytes()
    ceiling = resident + max(_LEAST_HEADROOM, resident // 10)
    for number, _ in enumerate(steps):
        yield
        if number % 8 == 0 and resident_bytes() > ceiling:
            return
