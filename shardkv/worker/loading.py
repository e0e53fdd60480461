"""Reading a shard's files, or Redis's, into a host's dbs a step at a time."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from shardkv.commands.host import Host
from shardkv.commands.replay import Replayer, replay_redis_log
from shardkv.formats.batches import BatchReader
from shardkv.formats.errors import FormatError
from shardkv.formats.rdb_reader import RdbReader
from shardkv.formats.source import Source
from shardkv.net.messages import Load, Loaded
from shardkv.worker.disk import FileError

_log = logging.getLogger("shardkv")

_REPLAY_SLICE = 32768


def hold_note(hold_id: str, workers: list[int]) -> bytes:
    """What marks the batches of one hold, in the logs of the workers that wrote."""
    return f"{hold_id}@{sum(1 << worker for worker in workers):x}".encode()


def _workers_of(note: bytes) -> list[int]:
    mask = int(note.partition(b"@")[2], 16)
    return [worker for worker in range(mask.bit_length()) if mask >> worker & 1]


@contextmanager
def open_source(path: str) -> Iterator[Source]:
    try:
        with open(path, "rb", buffering=0) as file:
            yield Source(file.read, os.fstat(file.fileno()).st_size)
    except FileNotFoundError:
        raise FileError(f"{path}: the file is missing") from None
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from None
    except FormatError as error:
        raise FileError(f"{path}: {error}") from None


def is_logged_everywhere(note: bytes, logs_by_shard: list[list[str]]) -> bool:
    """A hold took place only if every part of it is in its worker's log."""
    return all(_has_batch(logs_by_shard[worker], note) for worker in _workers_of(note))


def _has_batch(logs: list[str], note: bytes) -> bool:
    for path in reversed(logs):
        with open_source(path) as source:
            reader = BatchReader(source)
            while reader.next() is not None:
                if reader.note == note:
                    return True
    return False


class Loader:
    """Its generators yield the bytes read so far, about every millisecond."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._done = 0  # bytes, in the files before the one that is open
        self._expired = 0
        self._cuts: dict[str, int] = {}
        self._functions: list[bytes] = []

    def result(self) -> Loaded:
        keys = {db.index: db.size() for db in self._host.keyspace.owned if db.size()}
        return Loaded(keys, self._expired, self._cuts, self._functions)

    def load_shard(self, order: Load) -> Iterator[int]:
        if order.base is not None and order.base.endswith(".rdb"):
            # A log may give a key of the base more time, so with one nothing is dropped as due.
            has_log = order.logging or bool(order.logs)
            yield from self._load_rdb(order.base, 0 if has_log else self._host.keyspace.moment.now)
        elif order.base is not None:
            yield from self._replay(order.base, None)
        written = [path for path in order.logs if not os.path.isfile(path) or os.stat(path).st_size]
        for path in written:
            yield from self._replay(path, order if path == written[-1] else None)

    def load_redis(self, paths: list[str]) -> Iterator[int]:
        replayer = Replayer(self._host)
        for path in paths:
            with open_source(path) as source:
                for _ in replay_redis_log(source, replayer, path == paths[-1]):
                    yield self._done + source.position
                self._done += source.position
        self._functions = replayer.functions

    def _load_rdb(self, path: str, now: int) -> Iterator[int]:
        with open_source(path) as source:
            reader = RdbReader(source, Replayer(self._host).database, now)
            while reader.step():
                yield self._done + source.position
            self._done += source.position
            self._expired += reader.expired

    def _replay(self, path: str, last_of: Load | None) -> Iterator[int]:
        """Only the last log that has anything in it may have an unfinished tail."""
        replayer = Replayer(self._host)
        with open_source(path) as source:
            reader = BatchReader(source)
            start, body = 0, reader.next()
            while body is not None:
                note, end = reader.note, reader.sound_size
                following = reader.next()
                in_doubt = following is None and note and last_of is not None
                if in_doubt and last_of and not is_logged_everywhere(note, last_of.logs_by_shard):
                    _log.warning("%s: undoing work across workers that did not finish", path)
                    self._cuts[path] = start
                    break
                for at in range(0, len(body), _REPLAY_SLICE):
                    replayer.run(body[at : at + _REPLAY_SLICE])
                    yield self._done + start + at
                start, body = end, following
            if reader.torn:
                if last_of is None or not self._host.shared.settings.aof_load_truncated:
                    raise FormatError(f"truncated or corrupt after byte {reader.sound_size}")
                _log.warning("%s: dropping an unfinished write after byte %d", path, start)
                self._cuts[path] = start
            self._done += source.position
