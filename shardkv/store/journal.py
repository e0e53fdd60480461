"""The stream of effects: commands that, replayed in order, repeat every change."""

from typing import final

from librt.strings import BytesWriter
from mypy_extensions import i64

from shardkv.protocol.numbers import format_int
from shardkv.protocol.reply import write_command


@final
class Journal:
    def __init__(self) -> None:
        self.enabled = False
        self.changes: i64 = 0  # counted whether or not effects are kept
        self._buffer = BytesWriter()
        self._db: i64 = -1
        self._group_depth: i64 = 0
        self._group_open = False

    def size(self) -> i64:
        return len(self._buffer)

    def record(self, db: i64, name: bytes, args: list[bytes]) -> None:
        if not self.enabled:
            return
        if db != self._db:
            self._db = db
            write_command(self._buffer, b"SELECT", [format_int(db)])
        if self._group_depth and not self._group_open:
            self._group_open = True
            write_command(self._buffer, b"MULTI", [])
        write_command(self._buffer, name, args)

    def begin_group(self) -> None:
        """Effects up to the matching `end_group` go between MULTI and EXEC."""
        self._group_depth += 1

    def end_group(self) -> None:
        self._group_depth -= 1
        if self._group_open and self._group_depth == 0:
            self._group_open = False
            write_command(self._buffer, b"EXEC", [])

    def take(self) -> bytes:
        effects = self._buffer.getvalue()
        if len(effects) > 1 << 20:
            self._buffer = BytesWriter()
        else:
            self._buffer.truncate(0)
        return effects

    def restart(self) -> None:
        """The next effect begins a new stream, and so names its db."""
        self._db = -1
