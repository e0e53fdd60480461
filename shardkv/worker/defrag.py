"""Making the process smaller, in slices, after its data has shrunk."""

from collections.abc import Iterator

from shardkv.engine.stats.sample import resident_bytes
from shardkv.runtime.malloc import release_free_memory
from shardkv.store.keyspace import Keyspace
from shardkv.store.lazyfree import free_tail

_SHRUNK = 0.85  # It runs once the data is this share of its peak since the last run.
_LEAST_FREED = 1 << 16
_LEAST_UNUSED = 8 << 20
_ROUNDS = 2  # the first packs objects into pools, and the second packs pools into arenas
_PASSES = 2  # the first one's copies only plug the holes in pools that are in use
_SLACK = 4 << 20
_MOST_GROWTH = 1.05


class Defragmenter:
    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace = keyspace
        self._peak = 0
        self._empty_size = resident_bytes()

    def note_size(self) -> None:
        self._peak = max(self._peak, self._keyspace.footprint())

    def is_due(self) -> bool:
        used: int = self._keyspace.footprint()
        has_shrunk = float(used) < self._peak * _SHRUNK - _LEAST_FREED
        return has_shrunk and resident_bytes() - self._empty_size - used > _LEAST_UNUSED

    def steps(self) -> Iterator[bool]:
        self._peak = self._keyspace.footprint()
        yield from release_free_memory()
        for _ in range(_ROUNDS):
            if resident_bytes() - self._empty_size < (1 + _PASSES) * self._peak + _SLACK:
                break
            originals: list[bytes] = []
            yield from self._copy_small_objects(originals)
            while originals:
                free_tail(originals)
                yield True

    def _copy_small_objects(self, originals: list[bytes]) -> Iterator[bool]:
        """Copy objects into memory that is free already. It gives up if the process grows."""
        ceiling = resident_bytes() * _MOST_GROWTH
        for db in self._keyspace.in_use * _PASSES:
            for _ in db.defragment(originals):
                yield True
                if resident_bytes() > ceiling:
                    return
