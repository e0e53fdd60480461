"""How full each region of memory is, and which regions to empty.

A region is an aligned range of addresses. CPython's `id` is an object's address, so adding up the
stored objects by address shows how they are spread, with no help from the allocator.
"""

from collections.abc import Iterator
from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i32, i64

LARGEST_IN_POOL: Final = 512  # Python's allocator leaves larger blocks to malloc.

_ZONE_SHIFT: Final = 28  # Counters exist only for the zones of 256 MB that hold something.
_RANKS: Final = 64
_CONDEMNED: Final = -1


@final
class Space:
    """Memory that an allocator can reuse or give back one region at a time."""

    def __init__(self, in_pools: bool, shift: i64, percent: i64, by_address: bool) -> None:
        self.in_pools = in_pools  # Whether it has Python's small blocks, or else malloc's.
        self.shift = shift
        self.capacity: i64 = (1 << shift) * percent // 100  # What a well-filled region holds.
        self.by_address = by_address  # It keeps the highest regions, and not the fullest.


# A pool has blocks of one size, and can serve another size only once it is empty.
POOLS: Final = Space(True, 14, 94, False)
# An arena of 64 pools is unmapped once it is empty. Arenas are not aligned, so only neighbouring
# regions free any. The kernel maps downwards, so the highest are beside the interpreter's own.
ARENAS: Final = Space(True, 20, 90, True)
HEAP: Final = Space(False, 18, 97, False)


@final
class Regions:
    """Call `count` for each object, then run `condemn`, and then ask `is_condemned`."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.live: i64 = 0  # The bytes that were counted.
        self._occupied: i64 = 0  # The regions that hold any of them.
        self._shift = space.shift
        self._per_zone: i64 = 1 << (_ZONE_SHIFT - space.shift)
        self._zones: list[_Zone] = []

    def count(self, address: i64, size: i64) -> None:
        self.live += size
        end = address + size
        while address < end:
            zone = self._zone_of(address)
            if zone is None:
                zone = _Zone(address >> _ZONE_SHIFT, self._per_zone)
                self._zones.append(zone)
            region = address >> self._shift
            stop = min(end, (region + 1) << self._shift)
            at = region & (self._per_zone - 1)
            if zone.used[at] == 0:
                self._occupied += 1
            zone.used[at] += i32(stop - address)
            address = stop

    def spare_bytes(self) -> i64:
        """How much memory packing the objects would empty."""
        return (self._occupied - self._needed()) << self._shift

    def condemn(self) -> Iterator[None]:
        """Keep as many regions as the objects need, and mark the others. It works in steps."""
        zones = sorted(self._zones, key=lambda zone: zone.number)
        of_rank = vec[i64]([0] * (_RANKS + 1))
        for zone in zones:
            self._rank(zone, of_rank)
            yield
        # From here on, `of_rank` says how many regions of each rank are to be condemned.
        left = max(self._occupied - self._needed(), i64(0))
        for rank in range(i64(_RANKS + 1)):
            of_rank[rank] = min(of_rank[rank], left) if rank < _RANKS else i64(0)
            left -= of_rank[rank]
        for zone in zones:
            self._mark(zone, of_rank)
            yield

    def is_condemned(self, address: i64) -> bool:
        zone = self._zone_of(address)
        at = (address >> self._shift) & (self._per_zone - 1)
        return zone is not None and zone.used[at] == _CONDEMNED

    def _needed(self) -> i64:
        return self.live // self.space.capacity + 1

    def _rank_of(self, used: i64) -> i64:
        """Lower ranks are condemned first, and a well-filled region has the highest."""
        if self.space.by_address:
            return 0
        return min(used * _RANKS // self.space.capacity, i64(_RANKS))

    def _rank(self, zone: "_Zone", of_rank: vec[i64]) -> None:
        for used in zone.used:
            if used:
                of_rank[self._rank_of(i64(used))] += 1

    def _mark(self, zone: "_Zone", of_rank: vec[i64]) -> None:
        for at in range(self._per_zone):
            if zone.used[at]:
                rank = self._rank_of(i64(zone.used[at]))
                if of_rank[rank]:
                    of_rank[rank] -= 1
                    zone.used[at] = _CONDEMNED

    def _zone_of(self, address: i64) -> "_Zone | None":
        number = address >> _ZONE_SHIFT
        for zone in self._zones:
            if zone.number == number:
                return zone
        return None


@final
class _Zone:
    def __init__(self, number: i64, regions: i64) -> None:
        self.number = number
        self.used = vec[i32]([0] * regions)  # For each region its bytes, or _CONDEMNED.
