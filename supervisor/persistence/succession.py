"""What one manifest that replaces another adds to the timeline.

Every commit passes through here. So no job, move or change of tenants has to report to the
history, and the record is as atomic as the change itself.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from shardkv.config.layout import UNUSED
from shardkv.persistence.files import describe, sync_path
from shardkv.persistence.kept_files import HISTORY
from shardkv_supervisor.persistence.manifest import Manifest, ShardFiles
from shardkv_supervisor.persistence.timeline import (
    Beginning,
    Departure,
    Revision,
    Segment,
    Timeline,
)

_log = logging.getLogger("shardkv")


def succeed(
    old: Manifest,
    new: Manifest,
    now: int,
    keep: Callable[[Segment], bool],
    end_of_logs: Callable[[int], tuple[str, int]],
) -> Manifest:
    """`new` with its timeline up to date. `keep` is offered each segment that ends."""
    timeline = new.timeline
    now = in_order(replace(old, timeline=timeline), now)
    shards, kept = [], timeline.kept
    for shard, (was, files) in enumerate(zip_longest(old.shards, new.shards)):
        before, after = was or ShardFiles(), files or ShardFiles()
        if after.logs:
            after = replace(after, since=max(after.since or now, before.since))
        if files is not None:
            shards.append(after)
        if before.since and before.logs[:1] != after.logs[:1]:
            dropped = [log for log in before.logs if log not in after.logs]
            ended = Segment(shard, before.since, after.since or now, before.base, dropped)
            if ended.since < ended.until and keep(ended):
                kept = [*kept, ended]
    new = replace(new, shards=shards, timeline=replace(timeline, kept=kept))
    segments = new.segments()
    if not segments:
        return replace(new, timeline=Timeline())
    # A swap has added its own departures, which must have the time of its batches.
    is_swap = any(count > old.swaps.get(shard, 0) for shard, count in new.swaps.items())
    if old.placement != new.placement and not is_swap:
        new = with_departures(old, new, now)
    timeline = new.timeline
    if old.segments() and _layout_of(old) != _layout_of(new):
        beginnings = [*timeline.beginnings, *_beginnings(old, new, now, end_of_logs)]
        timeline = replace(timeline, beginnings=beginnings)
    if old.tenant_functions != new.tenant_functions:
        for revision in _revisions(old, new, now):
            timeline = timeline.with_revision(revision)
    if old.tenants.keys() - new.tenants.keys():
        revisions = [each for each in timeline.revisions if each.tenant in new.tenants]
        timeline = replace(timeline, revisions=revisions)
    timeline = timeline.from_time(min(each.since for each in segments))
    # The same object is not encoded again.
    return replace(new, timeline=old.timeline if timeline == old.timeline else timeline)


def in_order(manifest: Manifest, now: int) -> int:
    """The time for the next entry. The record must stay in order, even if the clock is set back."""
    timeline = manifest.timeline
    latest = [rows[-1].time for rows in (timeline.beginnings, timeline.departures) if rows]
    return max([now, *latest, *(files.since for files in manifest.shards)])


def with_departures(old: Manifest, new: Manifest, time: int) -> Manifest:
    """`new`, in whose timeline the dbs that have changed shards did so at that time."""
    by_shard = defaultdict(list)
    for db, (was, shard) in enumerate(zip(old.placement, new.placement, strict=False)):
        if was not in (shard, UNUSED):
            by_shard[was].append(db)
    added = [Departure(time, dbs, shard) for shard, dbs in by_shard.items()]
    timeline = replace(new.timeline, departures=[*new.timeline.departures, *added])
    return replace(new, timeline=timeline if new.segments() else new.timeline)


def link_into_history(directory: Path, segment: Segment) -> bool:
    """Give the segment's files a second name, which outlasts their own. False if that fails."""
    folder = directory / HISTORY / segment.folder
    try:
        folder.parent.mkdir(0o700, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        for name in filter(None, [segment.base, *segment.logs]):
            (folder / name).unlink(missing_ok=True)
            os.link(directory / f"shard-{segment.shard}" / name, folder / name)
        for name in segment.logs:  # This frees the room that was reserved past the log's end.
            os.truncate(folder / name, (folder / name).stat().st_size)
        sync_path(folder)
        sync_path(folder.parent)
    except OSError as error:
        _log.warning("shard-%d's older files are not kept: %s", segment.shard, describe(error))
        return False
    return True


def _layout_of(manifest: Manifest) -> tuple[object, ...]:
    return manifest.placement, manifest.tenants, manifest.retired


def _revisions(old: Manifest, new: Manifest, now: int) -> Iterator[Revision]:
    for tenant in sorted(old.tenant_functions | new.tenant_functions):
        were, are = (each.tenant_functions.get(tenant, {}) for each in (old, new))
        if were != are and tenant in new.tenants:
            names = [name for name in were | are if were.get(name) != are.get(name)]
            yield Revision(now, tenant, {name: were.get(name) for name in names})


def _beginnings(
    old: Manifest, new: Manifest, now: int, end_of_logs: Callable[[int], tuple[str, int]]
) -> Iterator[Beginning]:
    changed = {n for n in old.tenants | new.tenants if old.tenants.get(n) != new.tenants.get(n)}
    were, are = (
        {db: name for name in changed & m.tenants.keys() for db in m.tenants[name]["dbs"]}
        for m in (old, new)
    )
    dbs = {db for db in were | are if were.get(db) != are.get(db)}
    dbs.update(old.retired, range(len(old.placement), len(new.placement)))
    if UNUSED in old.placement:
        dbs.update(db for db, shard in enumerate(old.placement) if shard == UNUSED)
    groups = defaultdict(list)
    for db in sorted(dbs.difference(new.retired)):
        if db < len(new.placement) and new.placement[db] != UNUSED:
            groups[new.placement[db], are.get(db) in old.tenants].append(db)
    for (shard, is_addition), group in groups.items():
        has_logs = all(shard < m.workers and m.shards[shard].logs for m in (old, new))
        log, size = end_of_logs(shard) if has_logs else ("", 0)
        yield Beginning(now, group, is_addition, log, size)
