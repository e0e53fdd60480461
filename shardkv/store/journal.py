"""The stream of effects: commands that, replayed in order, repeat every change."""

from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from shardkv.protocol.numbers import format_int
from shardkv.protocol.reply import Reply

_KEPT_CAPACITY: Final = 1 << 20


@final
class Journal:
    def __init__(self) -> None:
        self.enabled = False
        self.changes: i64 = 0  # counted whether or not effects are kept
        self.expiries: list[tuple[int, bytes, list[bytes]]] | None = None  # Kept for a savepoint.
        # Raises ReplyError unless effects of so many bytes can be kept. Only moves ask first.
        self.require_room: Callable[[int], None] = lambda size: None
        self._effects = Reply(False, _KEPT_CAPACITY)  # which copies no large value
        self._db: i64 = -1
        self._group_depth: i64 = 0
        self._group_open = False

    def size(self) -> i64:
        return self._effects.size()

    def record(self, db: i64, name: bytes, args: list[bytes]) -> None:
        if not self.enabled:
            return
        if db != self._db:
            self._db = db
            self._write(b"SELECT", [format_int(db)])
        if self._group_depth and not self._group_open:
            self._group_open = True
            self._write(b"MULTI", [])
        self._write(name, args)

    def record_expiry(self, db: i64, name: bytes, args: list[bytes]) -> None:
        """An effect that no command asked for."""
        self.record(db, name, args)
        if self.expiries is not None:
            self.expiries.append((db, name, args))

    def begin_group(self) -> None:
        """Effects up to the matching `end_group` go between MULTI and EXEC."""
        self._group_depth += 1

    def end_group(self) -> None:
        self._group_depth -= 1
        if self._group_open and self._group_depth == 0:
            self._group_open = False
            self._write(b"EXEC", [])

    def mark(self) -> tuple[int, int, int, bool]:
        """For `go_back`, as long as no effects are taken and no group begins or ends."""
        return self.size(), self.changes, self._db, self._group_open

    def go_back(self, mark: tuple[int, int, int, bool]) -> None:
        size, self.changes, self._db, self._group_open = mark
        self._effects.truncate(size)

    def take(self) -> bytes:
        return self._effects.take()

    def take_pieces(self) -> list[bytes]:
        return self._effects.take_pieces()

    def restart(self) -> None:
        """The next effect begins a new stream, and so names its db."""
        self._db = -1

    def _write(self, name: bytes, args: list[bytes]) -> None:
        effects = self._effects
        effects.array(i64(len(args)) + 1)
        effects.bulk(name)
        effects.bulks(args)
