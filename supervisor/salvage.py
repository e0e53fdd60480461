"""Keeping the other workers' data when the service fails because of one."""

import logging
import os
from dataclasses import replace

from shardkv.net.messages import BeginSnapshot, WriteSnapshot
from shardkv.worker.disk import sync_path
from shardkv.worker.saving import write_rdb
from shardkv_supervisor.child import all_values
from shardkv_supervisor.directory import DataDirectory
from shardkv_supervisor.fleet import Fleet
from shardkv_supervisor.holds import Holds

_log = logging.getLogger("shardkv")


async def save_survivors(fleet: Fleet, holds: Holds, directory: DataDirectory) -> None:
    """A snapshot of what the server would hold had the dead come back with their old files.

    No job may be running. Raises ReplyError or OSError, and then the old files stand.
    """
    manifest = directory.manifest
    survivors = [child for child in fleet.living_workers() if child.ready]
    dead = set(fleet.workers) - {child.number for child in survivors}
    if dead and manifest.logs:
        _log.error("unsaved writes are lost: no snapshot has been taken since the log was closed")
        return
    name = f"dump-{directory.new_generation()}.rdb"
    async with holds.stopped([child.number for child in survivors]):
        await all_values([child.request(BeginSnapshot, None) for child in survivors])
    await all_values(
        [c.request(WriteSnapshot, directory.file(c.number, name), False, []) for c in survivors]
    )
    for number in dead:
        path = directory.file(number, name)
        if manifest.snapshot is None:
            write_rdb(path, [], [])
        else:
            os.link(directory.file(number, manifest.snapshot), path)
            sync_path(os.path.dirname(path))
    await directory.commit(
        lambda old: replace(old, snapshot=name, base=None, logs=[], marks=[], pristine=False)
    )
    _log.warning("the data of the other workers has been saved")
