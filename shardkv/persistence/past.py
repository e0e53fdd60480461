"""Rebuilding some dbs as they were at an earlier time, from one shard's base and logs.

The logs are read twice. A survey finds where they reach that time, and the SWAPDBs before it.
Going back over those gives the numbers that the dbs' contents had in the base. The ordinary loader
then loads only those, and follows them forward. So memory grows with these dbs alone.
"""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from shardkv.config.settings import Settings
from shardkv.formats.aof.landmarks import SWAP, Landmark, LogSurvey
from shardkv.formats.errors import FormatError
from shardkv.ipc.messages import Load
from shardkv.persistence.files import DamageError
from shardkv.persistence.loader import Loader, bare_context, open_source
from shardkv.persistence.replay import Lineage
from shardkv.store.database import Database

Place = tuple[int, int]  # A log's generation, and an offset in that log.


@dataclass
class Survey:
    """A shard's logs, divided at a time."""

    before: list[Landmark] = field(default_factory=list)
    after: list[Landmark] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)  # How much of each log precedes the time.
    is_cut: bool = False  # Some batch comes after the time.
    needs_every_db: bool = False


def generation_of(log: str) -> int:
    return int(os.path.basename(log).removeprefix("log-").removesuffix(".aof"))


def survey(order: Load, until: int, floor: Place = (0, 0)) -> Survey:
    """All that precedes `floor` counts as earlier than `until`. Raises FileError.

    Damage after that time does not matter, and only ends the survey.
    """
    found, logs = Survey(), order.logs
    for path in logs:
        generation, size = generation_of(path), os.path.getsize(path)
        offset = size if generation < floor[0] else floor[1] if generation == floor[0] else 0
        log = LogSurvey(until, offset, order.swaps)
        try:
            with open_source(path) as source:
                log.read(source)
                if log.is_torn and any(map(os.path.getsize, logs[logs.index(path) + 1 :])):
                    raise FormatError(f"truncated or corrupt after byte {log.end}")
        except DamageError:
            if log.cut is None and not found.is_cut:
                raise
        cut = 0 if found.is_cut else log.end if log.cut is None else log.cut
        found.before += [each for each in log.landmarks if each.offset < cut]
        found.after += [each for each in log.landmarks if each.offset >= cut]
        if cut:
            found.sizes[path] = cut
        found.needs_every_db |= log.is_of_format_1
        found.is_cut |= log.cut is not None
    return found


def rebuild(order: Load, found: Survey, dbs: set[int], settings: Settings) -> Iterator[Database]:
    """Yield those of the dbs that had keys, due ones included. Raises FileError.

    `settings.databases` must cover the tenants' dbs too.
    """
    lineage = Lineage(set(range(settings.databases)) if found.needs_every_db else dbs)
    for landmark in reversed(found.before):
        if landmark.kind == SWAP:
            lineage.swap(landmark.db, landmark.other)
    settings = replace(settings, databases=max(settings.databases, max(lineage.ever) + 1))
    context = bare_context(settings, sorted(lineage.ever), 0)
    loader = Loader(context)
    loader.lineage, loader.sizes = lineage, found.sizes
    # A hold that was rolled back has been cut from the log. Only a part that ends it is in doubt.
    loader.salvaging = True
    peers = [] if found.is_cut else order.logs_by_shard
    deque(loader.load_shard(order._replace(logs=[*found.sizes], logs_by_shard=peers)), maxlen=0)
    yield from (db for db in context.keyspace.in_use if db.index in dbs)
