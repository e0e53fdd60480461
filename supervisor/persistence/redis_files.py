"""Redis's files in the data directory: which to import, and which have changed since."""

import itertools
import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from shardkv.config.settings import Settings
from shardkv.formats.aof.redis_manifest import manifest_files
from shardkv.formats.errors import Fault, FormatError
from shardkv.persistence.files import FileError, as_file_error, fault_of
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.persistence.fingerprints import fingerprint_of
from shardkv_supervisor.persistence.load_errors import redis_file_refused
from shardkv_supervisor.persistence.manifest import Manifest


def redis_paths(settings: Settings) -> list[Path]:
    """Redis's files that exist, in the order that Redis prefers under this `appendonly`."""
    folder = Path(settings.dir)
    snapshot = folder / settings.dbfilename
    logs = [folder / settings.appenddirname, folder / settings.appendfilename]
    candidates = [*logs, snapshot] if settings.appendonly else [snapshot, *logs]
    return [path for path in candidates if path.is_file() or (path.is_dir() and os.listdir(path))]


@dataclass(frozen=True)
class RedisFiles:
    settings: Settings
    fingerprints: dict[Path, str]

    @staticmethod
    async def find(settings: Settings) -> "RedisFiles":
        try:
            found = {path: await fingerprint_of(path) for path in redis_paths(settings)}
        except OSError as error:
            raise redis_file_refused(as_file_error(error), Path(settings.dir)) from None
        return RedisFiles(settings, found)

    def foreign(self, manifest: Manifest) -> list[Path]:
        """The files that were found, except a snapshot that shardkv itself has published."""
        found = self.fingerprints.items()
        return [path for path, seen in found if seen not in manifest.published.get(path.name, [])]

    def recorded_in(self, manifest: Manifest) -> Manifest:
        """The manifest with these files' fingerprints, in place of earlier ones of such names."""
        settings, foreign = self.settings, self.foreign(manifest)
        names = (settings.dbfilename, settings.appenddirname, settings.appendfilename)
        known = {n: seen for n, seen in (manifest.redis_files or {}).items() if n not in names}
        published = {n: seen for n, seen in manifest.published.items() if n not in names}
        for path, seen in self.fingerprints.items():
            if path in foreign:
                known[path.name] = seen
            else:
                published[path.name] = [seen]
        return replace(manifest, redis_files=known, published=published)

    def choose(self, candidates: list[Path]) -> Path:
        """Pick the file to import. Only the operator can know whether Redis was using its log."""
        if choice := self._open_choice(candidates):
            names = " and ".join(map(str, candidates))
            raise FatalError(
                f"Redis has left {names}, and either may be out of date. Nothing was changed."
                f" Start {choice}, or move away the one that Redis was not using."
            )
        return candidates[0]

    def refuse_news(self, manifest: Manifest) -> None:
        """Refuse to start if a file of Redis's is new or changed, as its data would be hidden."""
        known = manifest.redis_files
        if known is None:
            return
        news = [p for p in self.foreign(manifest) if known.get(p.name) != self.fingerprints[p]]
        if not news:
            return
        folder = Path(self.settings.dir)
        folders = (folder / f"set-aside-{number}" for number in itertools.count(1))
        aside = shlex.quote(str(next(path for path in folders if not os.path.lexists(path))))

        def setting_aside(paths: list[Path], *patterns: str) -> str:
            words = " ".join([*(shlex.quote(str(path)) for path in paths), *patterns])
            return f"`mkdir {aside} && mv {words} {aside}`"

        # The files that have not changed go too, or one of them could be imported instead.
        old = [folder / "manifest", *(path for path in self.fingerprints if path not in news)]
        shards = f"{shlex.quote(str(folder))}/shard-*"
        names = " and ".join(map(str, news))
        raise FatalError(
            f"{folder} holds a data set of shardkv's, but someone else has since written {names}."
            f" Nothing was changed. To go on with shardkv's data, run {setting_aside(news)} and"
            f" start again. To import {' or '.join(path.name for path in news)} in its place, run"
            f" {setting_aside(old, shards)} and start {self._open_choice(news) or 'again'}."
        )

    def _open_choice(self, candidates: list[Path]) -> str:
        """The flags that choose between a log and a snapshot, if that choice is yet to be made."""
        snapshot = self.settings.dbfilename
        logs = [path.name for path in candidates if path.name != snapshot]
        if self.settings.appendonly_given or len(logs) in (0, len(candidates)):
            return ""
        return f"with --appendonly yes to import {logs[0]} or --appendonly no to import {snapshot}"


def files_of(source: Path, settings: Settings) -> list[Path]:
    """The file itself, or those that the manifest in Redis's appendonlydir names."""
    if not source.is_dir():
        return [source]
    listing = source / f"{settings.appendfilename}.manifest"
    try:
        return [listing.with_name(name) for name in manifest_files(listing.read_bytes())]
    except FileNotFoundError:
        problem, kind = "the file is missing", Fault.MISSING
    except OSError as error:
        problem, kind = str(error.strerror), fault_of(error)
    except FormatError as error:
        problem, kind = str(error), error.kind
    raise redis_file_refused(FileError(f"{listing}: {problem}", kind, str(listing)), source.parent)
