"""The tenants that a start begins with: the manifest's, or those of the file that it imports."""

import logging
from dataclasses import replace
from pathlib import Path

import trio

from shardkv.config.layout import UNUSED, Layout
from shardkv.config.placement import placement
from shardkv.config.settings import Settings
from shardkv.persistence.files import FileError, describe
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.manifest import Manifest
from shardkv_supervisor.persistence.redis_files import RedisFiles
from shardkv_supervisor.persistence.tenant_records import TenantRecord, records_in

_log = logging.getLogger("shardkv")


def layout_at_start(settings: Settings, directory: DataDirectory) -> Layout:
    """The processes are started from it, so it has to be known before any file is loaded."""
    records: dict[str, TenantRecord] = {}
    if directory.is_attached or directory.is_read_only:
        try:
            directory.read_manifest()
        except OSError as error:
            raise FatalError(f"cannot read {describe(error)}") from None
        if directory.may_import():
            records = _records_to_import(settings, directory)
    stored = directory.manifest
    if not records:
        return _stored_layout(settings, stored)
    # The directory's other tenants have no keys, so they get new dbs, out of the file's way.
    others = {name: each["options"] for name, each in stored.tenants.items() if name not in records}
    lines = {
        name: others.get(name, {}) | settings.tenant.get(name, {})
        for name in others | settings.tenant
    }
    workers = dict(enumerate(placement(settings)))
    workers |= {db: record.worker for record in records.values() for db in record.dbs}
    return Layout.at_start(
        replace(settings, tenant=lines),
        {name: {"dbs": each.dbs, "options": each.options} for name, each in records.items()},
        [workers.get(db, UNUSED) for db in range(max(workers) + 1)],
    )


def _stored_layout(settings: Settings, stored: Manifest) -> Layout:
    """A `databases` that was raised live stands, or else a server that has keys in the new dbs
    could not start again without an edit. CONFIG REWRITE may have stored any number on the way.
    """
    grown_from = 0
    first, databases = stored.grown_databases or (0, 0)
    if first <= settings.databases < databases:
        grown_from = settings.databases
        _log.info("databases stays %d, as CONFIG SET made it, and not %d", databases, grown_from)
        settings = replace(settings, databases=databases)
    parts = (stored.tenants, stored.placement, stored.retired, stored.shared_workers)
    return replace(Layout.at_start(settings, *parts), grown_from=grown_from)


def shards_to_keep(layout: Layout, stored: Manifest) -> int:
    """Idle workers start too, and are retired afterwards. That takes no conversion."""
    return stored.workers if stored.shared_workers == layout.shared_workers else 0


def _records_to_import(settings: Settings, directory: DataDirectory) -> dict[str, TenantRecord]:
    snapshot = Path(settings.dir) / settings.dbfilename
    try:
        records = records_in(snapshot) if snapshot.is_file() else {}
    except FileError:
        return {}  # If the file is to be imported, the import says what is wrong with it.
    if not records:
        return {}
    found = trio.run(RedisFiles.find, settings)
    foreign = found.foreign(directory.manifest)
    return records if foreign and found.choose(foreign) == snapshot else {}
