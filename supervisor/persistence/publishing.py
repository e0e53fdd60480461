"""Joining a snapshot's parts into the one RDB file that `dir` and `dbfilename` name.

The manifest has the fingerprint of the file that is there, which is how a file of someone else's
is told from ours. While one file replaces another the manifest has both fingerprints, so the next
start recognises whichever of them a crash leaves.
"""

import contextlib
import itertools
import logging
import os
import stat
from dataclasses import replace
from pathlib import Path

import trio

from shardkv.formats.rdb.writer import join_rdbs
from shardkv.persistence.files import SYNC_SIZE, FileError, create_private, naming, sync_path
from shardkv.persistence.kept_files import append_making_room
from shardkv.persistence.loader import open_source
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.fingerprints import Fingerprint, fingerprint_of
from shardkv_supervisor.persistence.tenant_records import TenantRecord, as_fields

_log = logging.getLogger("shardkv")


async def publish(directory: DataDirectory, name: str, tenants: list[TenantRecord]) -> None:
    """Publish the manifest's snapshot. Raises OSError or FileError, and then the old file stays."""
    manifest = directory.manifest
    assert manifest.snapshot is not None
    path, draft = directory.path / name, directory.snapshot_draft_path
    examined = _identity(path)
    old = await fingerprint_of(path) if path.is_file() else None
    is_ours = old in manifest.published.get(name, [])
    is_original = old is not None and old == (manifest.redis_files or {}).get(name)
    if examined is not None and not is_ours and not is_original:
        raise _changed_by_another(path)
    new = await trio.to_thread.run_sync(_join, directory.files(manifest.snapshot), tenants, draft)

    def move_into_place() -> None:
        if _identity(path) != examined:
            raise _changed_by_another(path)
        if examined is not None:
            _inherit_access(draft, path.stat())
        if is_original:
            _keep_original(path)
        draft.replace(path)
        sync_path(directory.path)

    with trio.CancelScope(shield=True):
        both = [old, new] if old is not None and is_ours else [new]
        await directory.commit(lambda now: replace(now, published=now.published | {name: both}))
        await trio.to_thread.run_sync(move_into_place)
        await directory.commit(lambda now: now.with_published(name, new))


def _join(parts: list[str], tenants: list[TenantRecord], draft: Path) -> str:
    """Write the joined file, and return its fingerprint."""
    fingerprint, synced = Fingerprint(), 0
    with contextlib.ExitStack() as files:
        sources = [files.enter_context(open_source(part)) for part in parts]
        with naming(draft), create_private(draft) as file:
            for piece in join_rdbs(sources, as_fields(tenants)):
                trio.from_thread.check_cancelled()
                append_making_room(file.fileno(), piece, str(draft))
                fingerprint.add(piece)
                if fingerprint.size - synced > SYNC_SIZE:
                    os.fdatasync(file.fileno())
                    synced = fingerprint.size
            os.fsync(file.fileno())
    return str(fingerprint)


def _identity(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _changed_by_another(path: Path) -> FileError:
    return FileError(f"{path} was written by someone else, and is left as it is; move it away")


def _inherit_access(draft: Path, old: os.stat_result) -> None:
    """A backup job that could read the old file must be able to read the new one."""
    with contextlib.suppress(OSError):  # If this fails, the file stays private.
        if draft.stat().st_gid != old.st_gid:
            os.chown(draft, -1, old.st_gid)
        draft.chmod(stat.S_IMODE(old.st_mode) | stat.S_IRUSR | stat.S_IWUSR)


def _keep_original(path: Path) -> None:
    for number in itertools.count(1):
        kept = path.with_name(f"{path.name}.original" + (f"-{number}" if number > 1 else ""))
        if _identity(kept) == _identity(path):
            return  # An earlier attempt has already made this link.
        if not os.path.lexists(kept):
            break
    try:
        # Unlike a rename, this never leaves the name absent.
        os.link(path, kept, follow_symlinks=False)
    except OSError:
        path.rename(kept)  # The file is another user's, or the file system has no links.
    sync_path(path.parent)
    _log.info("the earlier %s is kept as %s", path, kept.name)
