"""Reading the history: an RDB file of some dbs as they were, and a list of what happened to them.

A restore to a point in time is an ordinary restore of that file. The timeline says which segments
to read (timeline.py), and a short-lived child reads them (shardkv/persistence/past.py).
"""

import contextlib
import heapq
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import trio

from shardkv.config.tenant import Tenant
from shardkv.config.times import format_time
from shardkv.formats.aof.landmarks import JOIN, SWAP
from shardkv.formats.rdb.writer import RdbWriter
from shardkv.ipc.messages import Load
from shardkv.persistence.kept_files import HISTORY
from shardkv.persistence.past import Survey, generation_of, rebuild, survey
from shardkv.protocol.errors import TENANT_DELETED, ReplyError
from shardkv.store.database import Database
from shardkv.store.snapshot import Snapshot
from shardkv_supervisor.children.child_call import call_in_child
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.retention import Retention
from shardkv_supervisor.persistence.timeline import FOREVER, Reach, Segment, Span

MOST_EVENTS = 1000
_MOST_READERS = 2  # Each may hold a db in memory.
_GIVEN_UP = b"ERR That part of the history has just been given up"

Event = tuple[int, int, str, int]  # Its time, its db, its kind, and a swap's other db or else -1.
# What has a range of its own: an owner, its number for each db, and whether those are all it has.
Subject = tuple[Tenant | None, dict[int, int], bool]


class History:
    """Its methods raise ReplyError or OSError. All db numbers are server-wide."""

    def __init__(self, fleet: Fleet, holds: Holds, directory: DataDirectory) -> None:
        self.retention = Retention(fleet, holds.commits.log, directory)
        self._fleet = fleet
        self._holds = holds
        self._directory = directory
        self._readers = trio.Semaphore(_MOST_READERS)

    def within_reach(self, dbs: dict[int, int], is_whole: bool, until: int) -> int:
        """Returns the time, or refuses it. One up to 0 counts back from now."""
        until = until if until > 0 else int(time.time() * 1000) + until
        self._reach_at(dbs, is_whole, until)
        return until

    def libraries_at(self, tenant: str, until: int) -> list[bytes] | None:
        """None if they have changed too much since then to be known."""
        manifest = self._directory.manifest
        now = manifest.tenant_functions.get(tenant, {})
        texts = manifest.timeline.libraries_at(tenant, until, now)
        return None if texts is None else [code.encode("latin-1") for code in texts.values()]

    async def write_past(
        self,
        numbers: Callable[[], dict[int, int]],
        is_whole: bool,
        until: int,
        libraries: list[bytes],
        file: BinaryIO,
        room: int,
    ) -> None:
        """Write the dbs as they were at `until`.

        `numbers` gives each db's number in the file, and raises if the dbs have changed hands.
        """
        # Work across workers that began before that time must be committed or rolled back.
        async with self._holds.between(sorted({self._fleet.placement[db] for db in numbers()})):
            pass
        async with self._readers:
            wanted = numbers()
            reach = self._reach_at(wanted, is_whole, until)
            dbs = reach.existing(wanted.keys(), until)

            def write() -> None:
                _write_rdb(list(self._rebuild(reach, dbs, until)), wanted, libraries, file, room)

            await self._read(reach, dbs, write, [file.fileno()])

    async def listing(self, subjects: list[Subject]) -> dict[bytes, object]:
        """Each one's reach, and the latest flushes, restores and swaps that a restore can undo."""
        dbs = {db for _, numbers, _ in subjects for db in numbers}
        async with self._readers:
            reach = self.retention.reach()
            # A subject's dbs may have gone to another owner during the wait.
            tenants = self._fleet.layout.tenants
            if any(t and getattr(tenants.get(t.name), "id", None) != t.id for t, _, _ in subjects):
                raise ReplyError(TENANT_DELETED)
            work = partial(self._describe, reach, subjects, dbs)
            listing: dict[bytes, object] = await self._read(reach, dbs, work, [])
            return listing

    def _reach_at(self, dbs: dict[int, int], is_whole: bool, until: int) -> Reach:
        reach, settings = self.retention.reach(), self._fleet.shared.settings
        if not settings.unlogged_dbs().isdisjoint(dbs):
            raise ReplyError(b"NOHISTORY A db whose appendfsync is off has no history.")
        spans = _spans_of(reach, dbs, is_whole)
        if not spans:
            cause = b"" if settings.appendonly else b", since appendonly is off"
            raise ReplyError(b"NOHISTORY There is no history%b." % cause)
        if not _is_within(until, spans):
            there_is = ", and ".join(f"{format_time(a)} to {format_time(b - 1)}" for a, b in spans)
            text = f"NOHISTORY {format_time(until)} is out of reach. The history covers {there_is}."
            raise ReplyError(text.encode())
        return reach

    async def _read(
        self, reach: Reach, dbs: set[int], work: Callable[[], Any], fds: list[int]
    ) -> Any:
        """A rewrite that ends meanwhile leaves the live segments' files in place."""
        live = [self._order(s) for s in _segments_of(reach, dbs) if s.until == FOREVER]
        paths = [path for order in live for path in (order.base, *order.logs) if path]
        with self._directory.keeping(paths):
            return await call_in_child("history", work, fds)

    def _order(self, segment: Segment) -> Load:
        directory = self._directory
        is_live = segment.until == FOREVER
        folder = f"shard-{segment.shard}" if is_live else f"{HISTORY}/{segment.folder}"
        base, *logs = (
            n and f"{directory.path}/{folder}/{n}" for n in (segment.base, *segment.logs)
        )
        order = Load(0, base, list(filter(None, logs)), [], True)
        if not is_live:
            return order
        peers = [directory.logs(n) for n in range(directory.manifest.workers)]
        return order._replace(logs_by_shard=peers, swaps=directory.manifest.swaps_of(segment.shard))

    # In the child

    def _rebuild(self, reach: Reach, dbs: set[int], until: int) -> Iterator[Database]:
        settings = replace(self._fleet.shared.settings, databases=len(self._fleet.placement))
        by_shard = defaultdict(set)
        for db in dbs:
            by_shard[reach.shards_from(db, until)[0]].add(db)
        for shard, its_dbs in by_shard.items():
            segment = reach.segment_at(shard, until)
            if segment is None:
                raise ReplyError(_GIVEN_UP)
            order = self._order(segment)
            with _unless_given_up(order):
                found = self._survey(reach, segment, its_dbs, until)
                yield from rebuild(order, found, its_dbs, settings)

    def _survey(self, reach: Reach, segment: Segment, dbs: set[int], until: int) -> Survey:
        ends = [each for db in dbs for each in reach.beginnings_of(db) if each.log]
        # A place in a log says nothing about the log of another shard.
        own = [b for b in ends if reach.shards_from(b.dbs[0], b.time)[0] == segment.shard]
        floor = max(((generation_of(each.log), each.size) for each in own), default=(0, 0))
        found = survey(self._order(segment), until, floor)
        # The log gets a db that is turned on only once the disk and the worker allow it.
        joins = [each.time for each in found.after if each.kind == JOIN and each.db in dbs]
        if joins or (floor[1] and floor[0] > generation_of(segment.logs[-1])):
            start = format_time(max([until, *joins]))
            raise ReplyError(f"NOHISTORY The history begins only after {start}.".encode())
        return found

    def _describe(
        self, reach: Reach, subjects: list[Subject], dbs: set[int]
    ) -> dict[bytes, object]:
        ranges = []
        owners: dict[int, Tenant | None] = {}
        for tenant, numbers, is_whole in subjects:
            spans = [(a, b - 1) for a, b in _spans_of(reach, numbers, is_whole)]
            ranges.append((_name_of(tenant), None if is_whole else min(numbers.values()), spans))
            owners.update(dict.fromkeys(numbers, tenant))
        latest = self._latest_events(reach, dbs)
        events = []
        for moment, db, kind, other in latest[-MOST_EVENTS:]:
            tenant = owners[db]
            number = partial(_number_of, tenant)
            events.append((moment, _name_of(tenant), number(db), kind, number(other)))
        return {b"ranges": ranges, b"events": events, b"is-partial": int(len(latest) > MOST_EVENTS)}

    def _latest_events(self, reach: Reach, dbs: set[int]) -> list[Event]:
        spans = {db: reach.of_db(db) for db in dbs}
        events: list[Event] = []
        for segment in _segments_of(reach, dbs):
            order = self._order(segment)
            with contextlib.suppress(ReplyError), _unless_given_up(order):
                for each in survey(order, 0).after:
                    sides = {each.db: each.other, each.other: each.db}
                    events += [
                        (each.time, db, each.kind, other if each.kind == SWAP else -1)
                        for db, other in sides.items()
                        if each.kind != JOIN
                        and _is_within(each.time, spans.get(db, []))
                        and reach.shards_from(db, each.time)[0] == segment.shard
                        # A move flushes the db in the shards that it enters and leaves.
                        and (
                            each.kind == SWAP
                            or reach.shards_from(db, each.time + 1)[0] == segment.shard
                        )
                    ]
            events = heapq.nlargest(MOST_EVENTS + 1, events)
        return events[::-1]


def _spans_of(reach: Reach, dbs: dict[int, int], is_whole: bool) -> list[Span]:
    return reach.of_all(dbs) if is_whole else reach.of_db(min(dbs))


def _name_of(tenant: Tenant | None) -> str:
    return "" if tenant is None else tenant.name


def _number_of(tenant: Tenant | None, db: int) -> int | None:
    if tenant is None:
        return None if db < 0 else db
    return tenant.dbs.index(db) if db in tenant.dbs else None


def _segments_of(reach: Reach, dbs: set[int]) -> list[Segment]:
    shards = {shard for db in dbs for shard in reach.shards_from(db, 0)}
    return [segment for segment in reach.segments if segment.shard in shards]


def _is_within(moment: int, spans: list[Span]) -> bool:
    return any(since <= moment < until for since, until in spans)


@contextlib.contextmanager
def _unless_given_up(order: Load) -> Iterator[None]:
    """A file that is given up is also emptied, so what was read from it may have ended early."""
    try:
        yield
    finally:
        if not all(os.path.exists(path) for path in (order.base, *order.logs) if path):
            raise ReplyError(_GIVEN_UP)


def _write_rdb(
    dbs: list[Database], numbers: dict[int, int], libraries: list[bytes], file: BinaryIO, room: int
) -> None:
    snapshot = Snapshot(dbs)
    for part in snapshot.parts:
        part.db = numbers[part.db]
    writer = RdbWriter(snapshot, libraries, True, True)
    for piece in iter(writer.step, None):
        room -= len(piece)
        if room < 0:
            raise ReplyError(b"ERR The data would take over half of the server's free space")
        file.write(piece)
    file.flush()
    os.pwrite(file.fileno(), writer.header_patch, 0)
