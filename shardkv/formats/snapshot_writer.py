"""Turning a snapshot into bytes in short steps, whatever the format."""

import time
from collections.abc import Iterator
from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64

from shardkv.store.snapshot import Part, Snapshot, release
from shardkv.store.value import Entry

_STEP_SECONDS: Final = 0.0003
_STEP_BYTES: Final = 256 * 1024
_ENTRIES_PER_READ: Final = 64
_BYTES_PER_GLANCE: Final = 2048  # written between two looks at the clock


class SnapshotWriter:
    def __init__(self, snapshot: Snapshot) -> None:
        self.keys: i64 = 0  # written so far
        self._out = BytesWriter()
        self._snapshot = snapshot
        self._part: Part | None = None
        self._entries: list[Entry] = []  # the last one is next, or under way
        self._rest: Iterator[None] | None = None  # of the entry under way
        self._ended = False

    def step(self) -> bytes | None:
        """The next piece, which may be empty. None after the end."""
        if self._ended:
            return None
        out = self._out
        until = time.perf_counter() + _STEP_SECONDS
        while not self._ended:
            self._write_some()
            if len(out) >= _STEP_BYTES or time.perf_counter() >= until:
                break
        piece = out.getvalue()
        out.truncate(0)
        return self._prepare(piece, self._ended)

    def _write_some(self) -> None:
        if self._rest is not None:
            for _ in self._rest:
                return
            self._rest = None
            self._finish_entry()
        entries = self._entries
        if not entries:
            self._read()
        enough = len(self._out) + _BYTES_PER_GLANCE
        while entries and len(self._out) < enough:
            self._rest = self._write_entry(entries[-1])
            if self._rest is not None:
                return
            self._finish_entry()

    def _read(self) -> None:
        part = self._snapshot.read(self._entries, _ENTRIES_PER_READ)
        if part is None:
            self._ended = True
        elif self._entries and part is not self._part:
            self._part = part
            self._select(part)

    def _finish_entry(self) -> None:
        release(self._entries.pop())
        self.keys += 1

    # What a format provides

    def _select(self, part: Part) -> None:
        """Say that the entries that follow belong to this db."""
        raise NotImplementedError

    def _write_entry(self, entry: Entry) -> Iterator[None] | None:
        """Write an entry at once, or return the work that is left."""
        raise NotImplementedError

    def _prepare(self, piece: bytes, is_last: bool) -> bytes:
        raise NotImplementedError
