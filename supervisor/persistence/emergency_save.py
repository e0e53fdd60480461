"""Saving the workers that can be saved, when the server stops without the log and one cannot."""

import logging
import os
from dataclasses import replace

import trio

from shardkv.ipc.messages import BeginSnapshot, WriteSnapshot
from shardkv.persistence.files import sync_path
from shardkv.protocol.errors import ReplyError
from shardkv.worker.snapshot_job import write_rdb
from shardkv_supervisor.children.child import Child, all_values
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence.directory import DataDirectory

_log = logging.getLogger("shardkv")

_PATIENCE = 1.0  # seconds


async def save_survivors(fleet: Fleet, holds: Holds, directory: DataDirectory) -> list[Child]:
    """A snapshot in which each worker that is down or stuck has its part of the last one.

    Gives the stuck ones, whose memory may hold more. Writes must be paused, and no job running.
    Raises ReplyError or OSError, and then the old files stand.
    """
    await directory.attach()
    manifest = directory.manifest
    if manifest.logs:
        raise ReplyError(b"a worker is absent, and nothing was saved since the log was closed")
    name = f"dump-{directory.new_generation()}.rdb"
    living = [child for child in fleet.living_workers() if child.ready]
    survivors = [child for child in living if await _begin_snapshot(child, holds)]
    await all_values(
        [c.request(WriteSnapshot, directory.file(c.number, name), False, []) for c in survivors]
    )
    for number in set(fleet.workers) - {child.number for child in survivors}:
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
    return [child for child in living if child not in survivors]


async def _begin_snapshot(child: Child, holds: Holds) -> bool:
    try:
        with trio.fail_after(_PATIENCE):
            async with holds.stopped([child.number]):
                await child.request(BeginSnapshot, None).value()
    except (ReplyError, trio.TooSlowError):
        return False
    return True
