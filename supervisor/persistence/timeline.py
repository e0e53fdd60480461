"""The manifest's record of the past: which files have each db's history, and for which times.

A *segment* is one shard's base with the logs that follow it. It gives the state of that shard's
dbs at any time from `since` up to, but not including, `until`. The manifest's own files are each
shard's live segment, and `keep-history` keeps earlier ones.

Times are Unix milliseconds. The state *at* a time has the batches that are stamped before it.
Nothing here does I/O.
"""

from collections.abc import Collection, Iterable, Set
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple

FOREVER = 1 << 62
# For one tenant. Every commit writes the revisions again, so a tenant must not make them large.
MOST_REVISED = 512 << 10
_REVISION_OVERHEAD = 4 << 10

Span = tuple[int, int]  # It includes its start, and not its end.


class Segment(NamedTuple):
    shard: int
    since: int
    until: int  # FOREVER for a live one.
    base: str | None
    logs: list[str]

    @property
    def folder(self) -> str:
        return f"{self.until}-{self.shard}"


class Beginning(NamedTuple):
    """These dbs have no earlier history: they were another owner's, or `off`, or did not exist."""

    time: int
    dbs: list[int]
    is_addition: bool = False  # Their tenant is older, and gained them by raising `databases`.
    # Where their log ended. It keeps out an earlier owner's data even if the clock was set back.
    log: str = ""
    size: int = 0


class Departure(NamedTuple):
    """These dbs were in that shard until then."""

    time: int
    dbs: list[int]
    shard: int


class Gap(NamedTuple):
    """The logs were closed."""

    since: int
    until: int


class Revision(NamedTuple):
    """A change to a tenant's function libraries."""

    time: int
    tenant: str
    # The code that each changed library had before, or None if it is new. In place of all that,
    # None says that the libraries before this time are not known.
    before: dict[str, str | None] | None

    @property
    def size(self) -> int:
        entries = (self.before or {}).items()
        return _REVISION_OVERHEAD + sum(len(name) + len(code or "") for name, code in entries)


@dataclass(frozen=True)
class Timeline:
    """Each list is in the order of time, and has only what some segment still reaches."""

    kept: list[Segment] = field(default_factory=list)
    beginnings: list[Beginning] = field(default_factory=list)
    departures: list[Departure] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    revisions: list[Revision] = field(default_factory=list)
    off: list[int] = field(default_factory=list)  # The dbs that are not logged now.

    @staticmethod
    def decode(fields: dict[str, Any]) -> "Timeline":
        kinds = {
            "kept": Segment,
            "beginnings": Beginning,
            "departures": Departure,
            "gaps": Gap,
            "revisions": Revision,
        }
        rows: Any = {name: [kind(*r) for r in fields.get(name, [])] for name, kind in kinds.items()}
        return Timeline(**(fields | rows))

    def from_time(self, time: int) -> "Timeline":
        """Without what only earlier times need."""
        return replace(
            self,
            beginnings=[each for each in self.beginnings if each.time >= time],
            departures=[each for each in self.departures if each.time > time],
            gaps=[each for each in self.gaps if each.until > time],
            revisions=[each for each in self.revisions if each.time > time],
        )

    def with_revision(self, revision: Revision) -> "Timeline":
        """The tenant's oldest revisions are forgotten once they are too large together."""
        room, revisions = MOST_REVISED, []
        for each in reversed([*self.revisions, revision]):
            if each.tenant != revision.tenant:
                revisions.append(each)
            elif room >= 0:
                room -= each.size
                revisions.append(each if room >= 0 else each._replace(before=None))
        return replace(self, revisions=revisions[::-1])

    def libraries_at(self, tenant: str, time: int, now: dict[str, str]) -> dict[str, str] | None:
        """Given the tenant's present libraries. None if they are not known."""
        libraries: dict[str, str | None] = {**now}
        for each in reversed(self.revisions):
            if each.tenant == tenant and each.time > time:
                if each.before is None:
                    return None
                libraries |= each.before
        return {name: code for name, code in libraries.items() if code is not None}

    def with_logging(self, time: int, is_logging: bool, off: list[int]) -> "Timeline":
        """Record what is logged from that time on. Doing so twice changes nothing."""
        gaps, beginnings = self.gaps, self.beginnings
        is_in_gap = bool(gaps) and gaps[-1].until == FOREVER
        if is_logging and is_in_gap:
            gaps = [*gaps[:-1], Gap(gaps[-1].since, time)]
        elif not is_logging and not is_in_gap:
            gaps = [*gaps, Gap(time + 1, FOREVER)]
        if off != self.off and (turned_on := set(self.off).difference(off)):
            beginnings = sorted([*beginnings, Beginning(time, sorted(turned_on))])
        return replace(self, gaps=gaps, beginnings=beginnings, off=off)


class Reach:
    """The times to which each db can be restored, as of `now`."""

    def __init__(
        self, timeline: Timeline, segments: list[Segment], placement: list[int], now: int
    ) -> None:
        self.segments = segments
        self._placement = placement
        self._off = set(timeline.off)
        self._beginnings: dict[int, list[Beginning]] = {}
        for beginning in timeline.beginnings:
            for db in beginning.dbs:
                self._beginnings.setdefault(db, []).append(beginning)
        self._departures: dict[int, list[Departure]] = {}
        for departure in timeline.departures:
            for db in departure.dbs:
                self._departures.setdefault(db, []).append(departure)
        edges = [0, *(time for gap in timeline.gaps for time in gap), FOREVER]
        logged = _common(joined(zip(edges[::2], edges[1::2], strict=True)), [(0, now + 1)])
        self._by_shard = {
            shard: _common(joined((s.since, s.until) for s in segments if s.shard == shard), logged)
            for shard in {segment.shard for segment in segments}
        }

    def beginnings_of(self, db: int) -> list[Beginning]:
        return self._beginnings.get(db, [])

    def start_of(self, db: int) -> int:
        return max((each.time for each in self.beginnings_of(db)), default=0)

    def shards_from(self, db: int, time: int) -> list[int]:
        """The shard that had the db at that time, and then each one that has had it since."""
        later = [each.shard for each in self._departures.get(db, []) if each.time > time]
        return [*later, self._placement[db]]

    def segment_at(self, shard: int, time: int) -> Segment | None:
        covering = (s for s in self.segments if s.shard == shard and s.since <= time < s.until)
        return next(covering, None)

    def of_db(self, db: int) -> list[Span]:
        if db in self._off:
            return []
        spans: list[Span] = []
        since = self.start_of(db)
        stays = [(each.shard, each.time) for each in self._departures.get(db, [])]
        for shard, until in [*stays, (self._placement[db], FOREVER)]:
            spans += _common(self._by_shard.get(shard, []), [(since, until)])
            since = max(since, until)
        return joined(spans)

    def of_all(self, dbs: Collection[int]) -> list[Span]:
        """For a whole tenant. A db that it has gained was as good as empty before."""
        if not self._off.isdisjoint(dbs):
            return []
        return reduce(_common, (joined([(0, self._added(db)), *self.of_db(db)]) for db in dbs))

    def existing(self, dbs: Set[int], time: int) -> set[int]:
        return {db for db in dbs if self._added(db) <= time}

    def _added(self, db: int) -> int:
        beginnings = self.beginnings_of(db)
        return beginnings[-1].time if beginnings and beginnings[-1].is_addition else 0


def joined(spans: Iterable[Span]) -> list[Span]:
    """In order, with none empty, and those that touch made one."""
    result: list[Span] = []
    for since, until in sorted(span for span in spans if span[0] < span[1]):
        if result and since <= result[-1][1]:
            result[-1] = result[-1][0], max(until, result[-1][1])
        else:
            result.append((since, until))
    return result


def _common(first: list[Span], second: list[Span]) -> list[Span]:
    return joined((max(a[0], b[0]), min(a[1], b[1])) for a in first for b in second)
