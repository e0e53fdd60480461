"""One pass over a table as it was at an instant. store/snapshot.py explains the mechanism."""

from typing import final

from librt.strings import read_i64_le
from mypy_extensions import i64

from shardkv.store.compression.parts import CompressedParts
from shardkv.store.table.bucket import CONTENT_IN_SLOT, KEY_IN_SLOT, Cursor, headers_end
from shardkv.store.table.slots import Slots
from shardkv.store.value import Entry


@final
class SnapshotCursor(Cursor):
    def __init__(self, buckets: list[bytes], slots: Slots, parts: CompressedParts) -> None:
        super().__init__(slots, parts.clone())
        self.next: i64 = 0
        self._buckets = buckets  # The table's own list, which goes on changing.
        self._count: i64 = len(buckets)
        # A bit for each bucket: it has been read or set aside.
        self._done = bytearray((self._count >> 3) + 1)
        self._kept_buckets: list[bytes] = []
        # A bucket that uses slots is unpacked when it is set aside, since slots get reused.
        self._kept_entries: list[Entry] = []

    def backlog(self) -> i64:
        """How many buckets and entries have been set aside and not yet read."""
        return len(self._kept_buckets) + len(self._kept_entries)

    def keep(self, index: i64) -> None:
        """Set a bucket aside if it is still unread.

        Call it before the bucket or its values change.
        """
        if index >= self._count or not self._claim(index):
            return
        bucket = self._buckets[index]
        for at in range(i64(0), headers_end(bucket), 8):
            if read_i64_le(bucket, at) & (KEY_IN_SLOT | CONTENT_IN_SLOT):
                self._share_entries(bucket, self._kept_entries)
                return
        self._kept_buckets.append(bucket)

    def read_some(self, out: list[Entry]) -> bool:
        """Append a few entries to `out`. False once all have been read."""
        if self._kept_entries:
            out.append(self._kept_entries.pop())
        elif self._kept_buckets:
            self._share_entries(self._kept_buckets.pop(), out)
        elif self.next < self._count:
            if self._claim(self.next):
                self._share_entries(self._buckets[self.next], out)
            self.next += 1
        else:
            return False
        return True

    def _claim(self, index: i64) -> bool:
        """Mark a bucket as done. True if it was not done before."""
        flags: i64 = self._done[index >> 3]
        self._done[index >> 3] = flags | 1 << (index & 7)
        return flags >> (index & 7) & 1 == 0

    def _share_entries(self, bucket: bytes, out: list[Entry]) -> None:
        self.stand_before(bucket)
        while self.advance():
            entry = self.entry()
            if not isinstance(entry.content, bytes):
                entry.content.shared = True
            out.append(entry)
