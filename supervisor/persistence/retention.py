"""Keeping the timeline and the kept files in line with the settings, the clock and the disk."""

import contextlib
import shutil
import time
from dataclasses import replace
from pathlib import Path

import trio

from shardkv.engine.shared_state import CONDITIONS, SETTINGS
from shardkv.ipc.scoreboard import PLAIN_SIZE
from shardkv.persistence.kept_files import HISTORY, give_up_oldest, kept_folders, remove_folder
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.log_state import LogState
from shardkv_supervisor.persistence.manifest import Manifest
from shardkv_supervisor.persistence.timeline import Reach

_PERIOD = 1.0
_MOST_SPARE = 1 << 30


def wanted_room(disk_size: int, data_size: int) -> int:
    """The free space that history leaves: for a snapshot, its published copy, and the logs."""
    return 2 * data_size + min(disk_size // 10, _MOST_SPARE)


class Retention:
    def __init__(self, fleet: Fleet, log: LogState, directory: DataDirectory) -> None:
        self._fleet = fleet
        self._log = log
        self._directory = directory
        # What has been logged since when: the state that the manifest has, and then later ones.
        self._states: list[tuple[int, bool, list[int]]] = []
        self._changed = trio.Event()
        fleet.shared.listen(SETTINGS, self._follow_directive)
        self._follow_directive(None)

    async def watch(self) -> None:
        """Start it once the workers have loaded."""
        self._note_state(self._directory.opened_at)
        for topic in (SETTINGS, CONDITIONS):
            self._fleet.shared.listen(topic, lambda _: self._note_state(int(time.time() * 1000)))
        while True:
            self._changed = trio.Event()
            with contextlib.suppress(OSError):  # It is tried again, and `reach` does not need it.
                if self._directory.is_attached:
                    await self._tidy()
            with trio.move_on_after(_PERIOD):
                await self._changed.wait()

    def reach(self) -> Reach:
        manifest = self._up_to_date(self._directory.manifest)
        now = int(time.time() * 1000)
        return Reach(manifest.timeline, manifest.segments(), manifest.placement, now)

    def _follow_directive(self, key: bytes | None) -> None:
        self._directory.keeps_history = self._fleet.shared.settings.keep_history > 0

    def _note_state(self, now: int) -> None:
        settings = self._fleet.shared.settings
        off = sorted(settings.unlogged_dbs().difference(settings.retired_dbs))
        if not self._states or self._states[-1][1:] != (self._log.is_authoritative, off):
            self._states.append((now, self._log.is_authoritative, off))
            self._changed.set()

    def _up_to_date(self, manifest: Manifest) -> Manifest:
        timeline = manifest.timeline
        if timeline.kept:
            seconds = self._fleet.shared.settings.keep_history
            oldest = (time.time() - seconds) * 1000
            present = {folder.name for folder in kept_folders(self._directory.path)}
            kept = [
                s for s in timeline.kept if seconds and s.until > oldest and s.folder in present
            ]
            timeline = replace(timeline, kept=kept)
        for state in self._states if manifest.has_logs() or timeline.kept else []:
            timeline = timeline.with_logging(*state)
        return replace(manifest, timeline=timeline)

    async def _tidy(self) -> None:
        directory = self._directory
        folders: list[Path] = []
        if (directory.path / HISTORY).exists():
            data_size = sum(self._fleet.scoreboard.stats(PLAIN_SIZE))
            folders = await trio.to_thread.run_sync(leave_room, directory.path, data_size)
        await directory.wait_for_commit()  # It may have just made one of those folders.
        wanted = {each.folder for each in self._up_to_date(directory.manifest).timeline.kept}
        for folder in folders:
            if folder.name not in wanted:
                await trio.to_thread.run_sync(remove_folder, folder)
        states, manifest = len(self._states), directory.manifest
        is_undated = any(files.logs and not files.since for files in manifest.shards)
        if is_undated or self._up_to_date(manifest).timeline != manifest.timeline:
            await directory.commit(self._up_to_date)
        del self._states[: states - 1]


def leave_room(directory: Path, data_size: int) -> list[Path]:
    """Returns the folders that are left."""
    while (disk := shutil.disk_usage(directory)).free < wanted_room(disk.total, data_size):
        if not give_up_oldest(directory):
            break
    return kept_folders(directory)
