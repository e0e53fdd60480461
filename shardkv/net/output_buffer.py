"""Output that a socket or a file has not yet taken."""

import os
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, Final, final

from mypy_extensions import i64

PIECES_PER_WRITE: Final = 256


@final
class OutputBuffer:
    def __init__(self) -> None:
        self.size: i64 = 0
        self.over_soft_limit_since: i64 = 0
        self._pieces: deque[Any] = deque()

    def add(self, data: bytes, start: i64 = 0) -> None:
        if start < len(data):
            self._pieces.append(memoryview(data)[start:] if start else data)
            self.size += len(data) - start

    def write_to(self, fd: int) -> i64:
        pieces = self._pieces
        try:
            written = os.writev(fd, list(islice(pieces, PIECES_PER_WRITE)))
        except BlockingIOError:
            return 0
        self.size -= written
        rest = written
        while rest:
            piece = pieces.popleft()
            if len(piece) > rest:
                pieces.appendleft(memoryview(piece)[rest:])
                break
            rest -= len(piece)
        return written

    def drain(self, limit: int) -> Iterator[Any]:
        """Remove and yield all the output, in pieces of at most `limit` bytes."""
        while self._pieces:
            piece = memoryview(self._pieces.popleft())
            self.size -= len(piece)
            for at in range(0, len(piece), limit):
                yield piece[at : at + limit]

    def exceeds(self, limits: list[int], now: i64) -> bool:
        """Whether it is over `client-output-buffer-limit`, given as [hard, soft, seconds]."""
        hard, soft, seconds = limits
        if not soft or int(self.size) < soft:
            self.over_soft_limit_since = 0
        elif not self.over_soft_limit_since:
            self.over_soft_limit_since = now
        elif int(now - self.over_soft_limit_since) > seconds * 1000:
            return True
        return 0 < hard <= int(self.size)
