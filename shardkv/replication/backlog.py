"""The recent bytes of a replication stream, by their offsets. All replicas read the same copy.

The newest are kept in memory for partial resyncs. Older ones are kept only while a reader still
needs them, and then in a file, so a slow replica or a long full sync costs disk and not memory.
"""

import os
from collections import deque
from collections.abc import Callable
from typing import BinaryIO, Final, final

_BLOCK: Final = 256 * 1024


@final
class Backlog:
    def __init__(self, offset: int) -> None:
        self.start = offset  # Each block but the last is full, and the first begins here.
        self.end = offset
        # The oldest blocks are each a slot in the file, and the others are in memory.
        self._slots: deque[int] = deque()
        self._blocks: deque[bytearray] = deque()
        self._spare: bytearray | None = None  # A block that has been dropped, for the next one.
        self._free_slots: list[int] = []
        self._file: BinaryIO | None = None

    @property
    def in_memory(self) -> int:
        return self.end - self.start - self.on_disk

    @property
    def on_disk(self) -> int:
        return len(self._slots) * _BLOCK

    def append(self, data: bytes) -> None:
        rest = memoryview(data)
        while len(rest):
            at = (self.end - self.start) % _BLOCK
            if not at:
                self._blocks.append(self._spare or bytearray(_BLOCK))
                self._spare = None
            size = min(len(rest), _BLOCK - at)
            # Assigning to the bytearray's own slice would make a copy first.
            memoryview(self._blocks[-1])[at : at + size] = rest[:size]
            self.end += size
            rest = rest[size:]

    def read(self, offset: int, limit: int = _BLOCK) -> bytes:
        """At most `limit` bytes from there, and at least one. May raise OSError."""
        return bytes(self.view(offset, limit))

    def view(self, offset: int, limit: int) -> memoryview:
        """As `read`, without a copy. It is valid only until the backlog changes."""
        assert self.start <= offset < self.end
        number, at = (offset - self.start) // _BLOCK, (offset - self.start) % _BLOCK
        size = min(min(limit, _BLOCK - at), self.end - offset)
        if number >= len(self._slots):
            return memoryview(self._blocks[number - len(self._slots)])[at : at + size]
        assert self._file is not None
        return memoryview(os.pread(self._file.fileno(), size, self._slots[number] * _BLOCK + at))

    def truncate(self, offset: int) -> None:
        """Drop the bytes from there on. May raise OSError."""
        number, at = divmod(offset - self.start, _BLOCK)
        last = self.read(offset - at, at) if at else b""
        while len(self._slots) + len(self._blocks) > number:
            if self._blocks:
                self._blocks.pop()
            else:
                self._free_slots.append(self._slots.pop())
        self.end = offset - at
        self.append(last)

    def drop_before(self, offset: int) -> None:
        while self.start + _BLOCK <= min(offset, self.end):
            self.start += _BLOCK
            if self._slots:
                self._free_slots.append(self._slots.popleft())
            else:
                self._spare = self._blocks.popleft()
        if self._file is not None and not self._slots:
            self.close()

    def spill(self, kept: int, new_file: Callable[[], BinaryIO]) -> None:
        """Move all but about `kept` bytes to the file. If this raises OSError, nothing is lost."""
        while self.in_memory - _BLOCK > kept:
            if self._file is None:
                self._file = new_file()
            free = self._free_slots
            slot = free[-1] if free else len(self._slots)
            if os.pwrite(self._file.fileno(), self._blocks[0], slot * _BLOCK) < _BLOCK:
                raise OSError("the disk is full")
            self._slots.append(free.pop() if free else slot)
            self._spare = self._blocks.popleft()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
            self._free_slots.clear()
