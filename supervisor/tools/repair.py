"""Making a new data set of what is sound in a damaged one."""

import contextlib
import filecmp
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import trio

from shardkv.config.kinds import MAX_DATABASES
from shardkv.config.settings import Settings
from shardkv.formats.aof.annotations import EVERY_SWAP
from shardkv.formats.errors import Fault
from shardkv.persistence.files import FileError, sync_path
from shardkv.scripting.source import library_name
from shardkv.worker.snapshot_job import write_rdb
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.manifest import Manifest, ShardFiles
from shardkv_supervisor.persistence.tenant_records import TenantRecord, records_in
from shardkv_supervisor.tools.offline_load import UNKNOWN, Examiner, Finding


def repair(examiner: Examiner, has_manifest: bool) -> None:
    """Every old file is linked into a new folder first, so a crash at any point loses none."""
    directory = examiner.directory
    generation = directory.new_generation()
    aside = _set_aside(directory, generation)
    if not has_manifest:
        _guess_manifest(examiner)
    old = directory.manifest
    trio.run(directory.make_shard_directories, old.workers)
    name = f"dump-{generation}.rdb"
    copies: dict[int, dict[int, int]] = defaultdict(dict)  # By db, its keys in each shard.
    libraries = old.libraries()
    for shard in range(old.workers):
        finding, story = _best_of(examiner, shard)
        print(f"shard-{shard}: kept {sum(finding.loaded.keys.values()):,} keys, {story}")
        for db, keys in finding.loaded.keys.items():
            copies[db][shard] = keys
        if not has_manifest:
            libraries |= {library_name(code): code for code in finding.loaded.functions}
        functions = [] if shard else list(libraries.values())
        write_rdb(directory.file(shard, name), finding.context.keyspace.owned, functions)
        del finding  # so that only one shard is in memory
    owners = {db: _owner_of(db, keys, old) for db, keys in copies.items()}
    placement = old.placement
    if not has_manifest:
        databases = max(Settings().databases, max(owners, default=0) + 1)
        placement = [owners.get(db, db % old.workers) for db in range(databases)]
        print(f"The manifest is rebuilt, with {old.workers} shards and {len(libraries)} libraries.")
        _explain_lost_tenants(directory, databases)
    repaired = replace(
        Manifest.empty(old.workers, placement),
        snapshot=name,
        redis_files=old.redis_files,
        published=old.published,
        tenants=old.tenants,
        tenant_functions=old.tenant_functions,
        retired=old.retired,
        moved=sorted(db for db, keys in copies.items() if len(keys) > 1),
        shared_workers=old.shared_workers,
        grown_databases=old.grown_databases,
    ).with_functions(libraries)
    trio.run(directory.commit, lambda _: repaired)
    trio.run(directory.remove_unused)
    print(f"The old files are in {aside}. Delete that folder once you no longer need it.")


def _owner_of(db: int, keys_by_shard: dict[int, int], manifest: Manifest) -> int:
    """A move that was cut short leaves part of the db in its target's log."""
    shard = max(keys_by_shard, key=keys_by_shard.__getitem__)
    if len(keys_by_shard) > 1:
        if not manifest.has_logs():
            raise FatalError(f"db {db} is in two shards, so the files are not of one data set")
        print(f"A move has left db {db} in several shards. The largest copy is kept: shard-{shard}")
    return shard


def _explain_lost_tenants(directory: DataDirectory, databases: int) -> None:
    """Only the manifest knew whose each db is now, so no tenant is made from an older record."""
    records: dict[str, TenantRecord] = {}
    snapshot = directory.path / Settings().dbfilename
    with contextlib.suppress(FileError):
        records = records_in(snapshot)
    if not records and databases == Settings().databases:
        return
    needed = max([databases, *(db + 1 for record in records.values() for db in record.dbs)])
    print(
        "Any tenants were lost with the manifest, and every db is now the host's. Start with"
        f" --databases {needed}, and give each tenant its dbs with `tenant NAME dbs=DB,DB...`."
    )
    if records:
        print(f"When {snapshot.name} was saved, which may be out of date, they were:")
    for name, record in records.items():
        print(f"  tenant {name} dbs={','.join(map(str, record.dbs))}")


def _set_aside(directory: DataDirectory, generation: int) -> Path:
    while (aside := directory.path / f"set-aside-{generation}").exists():
        generation += 1
    paths = [directory.manifest_path, *(path for path, _ in directory.data_files())]
    aside.mkdir(0o700)
    folders = {aside, directory.path}
    for path in filter(Path.is_file, paths):
        link = aside / path.relative_to(directory.path)
        link.parent.mkdir(0o700, exist_ok=True)
        try:
            os.link(path, link)
        except OSError:  # the file is another user's, or the file system has no links
            sync_path(shutil.copy(path, link))
        folders.add(link.parent)
    for folder in folders:
        sync_path(folder)
    return aside


def _best_of(examiner: Examiner, shard: int) -> tuple[Finding, str]:
    """The latest state of a shard that its sound files give, and how it came about."""
    directory = examiner.directory
    manifest = directory.manifest
    start = manifest.start(shard)
    finding = examiner.shard(shard)
    if not finding.damage:
        return finding, "which is all of them"
    start_is_sound = start is None or finding.damage.path != directory.file(shard, start)
    if manifest.snapshot not in (None, start):
        later = _from_snapshot(examiner, shard, start_is_sound)
        if later is not None:
            return later
    if start_is_sound:
        return finding, f"as of the first {finding.commands:,} commands of the log{_until(finding)}"
    if finding.damage.kind is Fault.CHECKSUM and str(start).endswith(".rdb"):
        nothing = replace(finding, context=examiner.empty_context(shard))
        nothing.loaded.keys.clear()
        return nothing, f"since any key in {start} may be the damaged one"
    return finding, f"those that come before the damage in {start}"


def _until(finding: Finding) -> str:
    if not finding.last_time:
        return ""
    return time.strftime(", up to %Y-%m-%dT%H:%M:%SZ", time.gmtime(finding.last_time // 1000))


def _from_snapshot(
    examiner: Examiner, shard: int, start_is_sound: bool
) -> tuple[Finding, str] | None:
    """A snapshot that was taken after the damaged place makes up for it."""
    directory = examiner.directory
    manifest = directory.manifest
    assert manifest.snapshot is not None
    order = directory.load_order(shard, True)
    files = manifest.shards[shard]
    log, offset = files.log_offset or ("", 0)
    logs = order.logs[files.logs.index(log) :] if log in files.logs else []
    if start_is_sound and not logs:
        return None  # the snapshot is older than the base, or of unknown age
    if examiner.file(shard, manifest.snapshot).damage:
        return None
    snapshot = directory.file(shard, manifest.snapshot)
    finding = examiner.load(shard, order._replace(base=snapshot, logs=logs), offset)
    return finding, f"from {manifest.snapshot} and {finding.commands:,} later commands"


def _guess_manifest(examiner: Examiner) -> None:
    """From the files' generations. A job that was killed leaves later files that are not whole."""
    directory = examiner.directory
    files = sorted(directory.data_files(), key=lambda entry: entry[1])
    generations = {path.name: generation for path, generation in files}

    def named(kind: str, shard: int | None = None) -> list[str]:
        paths = [p for p, _ in files if shard is None or p.parent.name == f"shard-{shard}"]
        return list(dict.fromkeys(path.name for path in paths if path.name.startswith(kind)))

    def latest_whole(names: list[str], shards: Sequence[int]) -> str | None:
        for name in reversed(names[1:]):
            if not any(examiner.file(shard, name).damage for shard in shards):
                return name
        return names[0] if names else None

    def moves_missing_from(snapshot: str, shard: int) -> list[str]:
        """A worker that was absent from the snapshot has an older file under its name."""
        path, limit = directory.file(shard, snapshot), generations[snapshot]
        older = [directory.file(shard, n) for n in named("dump", shard) if generations[n] < limit]
        if not os.path.exists(path) or (older and not filecmp.cmp(older[-1], path, shallow=False)):
            return []
        return [name for name in named("moves", shard) if generations[name] < limit]

    def entry_of(shard: int, snapshot: str | None) -> ShardFiles:
        logs = named("log", shard) or named("log")[-1:]
        if not logs:
            return ShardFiles(moves=moves_missing_from(snapshot, shard) if snapshot else [])
        first = generations[logs[0]]
        # A shard that was added later never had the snapshot on which the others' logs began.
        dumps = {d for n in shards if logs[0] in named("log", n) for d in named("dump", n)}
        earlier = [name for name in named("dump") if name in dumps and generations[name] < first]
        own = [name for name in named("base", shard) if generations[name] == first]
        later = [name for name in named("base", shard) if generations[name] > first]
        base = latest_whole((own or earlier[-1:] or [""]) + later, [shard]) or None
        since = generations.get(base or "", 0)
        return ShardFiles(base, [name for name in logs if generations[name] >= since])

    signs = named("log") or (named("dump") or named("base"))[:1]
    holders = [path.parent.name for path, _ in files if path.name in signs]
    shards = range(max((int(name.removeprefix("shard-")) for name in holders), default=0) + 1)
    directory.manifest = Manifest.empty(len(shards), [UNKNOWN] * MAX_DATABASES)
    snapshot = latest_whole(named("dump"), shards)
    entries = [entry_of(shard, snapshot) for shard in shards]
    swaps = {str(shard): EVERY_SWAP for shard in shards}
    directory.manifest = replace(directory.manifest, snapshot=snapshot, shards=entries, swaps=swaps)
