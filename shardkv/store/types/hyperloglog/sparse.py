"""A sparse HyperLogLog's registers, which are runs:

00llllll             up to 64 zeros
01llllll llllllll    up to 16,384 zeros
1rrrrrll             up to 4 registers with a rank of up to 32
"""

from typing import Final, final

from librt.strings import BytesWriter
from librt.vecs import vec
from mypy_extensions import i64, mypyc_attr, u8

from shardkv.protocol.errors import ReplyError
from shardkv.store.types.hyperloglog.dense import raise_dense
from shardkv.store.types.hyperloglog.estimator import HEADER, RANKS, REGISTERS

_CORRUPT: Final = b"INVALIDOBJ Corrupted HLL object detected"

_LONG_ZEROS: Final = 0x40
_RANKED: Final = 0x80
_SHORT_ZERO_RUN: Final = 64
_RANKED_RUN: Final = 4
_HIGHEST_RANK: Final = 32
_TIDIED_RUNS: Final = 5


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class SparseEditor:
    """Raises registers in ascending order. Each search starts near where the last one ended."""

    def __init__(self, data: bytes, most_bytes: i64) -> None:
        self.data = data
        self._most_bytes = most_bytes
        # Where searches start: a run that the last edit cannot have changed, and its first
        # register.
        self._settled_at: i64 = HEADER
        self._settled_first: i64 = 0

    def raise_to(self, index: i64, rank: i64) -> bool:
        """Raise a register to at least `rank`.

        False, with no change, if only dense can hold that.
        """
        if rank > _HIGHEST_RANK:
            return False
        data = self.data
        previous, at, first = self._find_run(index)
        old_rank, length, end = _run_at(data, at)
        if old_rank >= rank:
            return True
        out = BytesWriter()
        out.write(data[:at])
        _write_run(out, old_rank, index - first)
        _write_run(out, rank, 1)
        _write_run(out, old_rank, first + length - index - 1)
        growth = len(out) - end
        if growth > 0 and len(data) + growth > self._most_bytes:
            return False
        out.write(data[end:])
        self.data = _join_runs(out.getvalue(), previous)
        return True

    def _find_run(self, index: i64) -> tuple[i64, i64, i64]:
        """The offsets of a register's run and of the one before, and the run's first register."""
        data = self.data
        size: i64 = len(data)
        at = previous = earlier = self._settled_at
        first = previous_first = earlier_first = self._settled_first
        while at < size:
            # This inlines `_run_at`, whose call would take most of the loop's time.
            code: i64 = data[at]
            end = at + 1
            length = (code & 3 if code >= _RANKED else code) + 1
            if code & (_RANKED | _LONG_ZEROS) == _LONG_ZEROS:
                if end == size:
                    break
                length = ((code & 63) << 8 | i64(data[end])) + 1
                end += 1
            if index < first + length:
                # Merging has reached the starting run, so the run before it is not known.
                if at == previous != HEADER:
                    self._settled_at = HEADER
                    self._settled_first = 0
                    return self._find_run(index)
                self._settled_at = earlier
                self._settled_first = earlier_first
                return previous, at, first
            earlier, previous, at = previous, at, end
            earlier_first, previous_first, first = previous_first, first, first + length
        raise ReplyError(_CORRUPT)


def sparse_histogram(data: bytes) -> vec[i64]:
    histogram = vec[i64]([0] * RANKS)
    at: i64 = HEADER
    covered: i64 = 0
    while at < len(data):
        rank, length, at = _run_at(data, at)
        histogram[rank] += length
        covered += length
    if covered != REGISTERS:
        raise ReplyError(_CORRUPT)
    return histogram


def raise_by_runs(data: bytearray, sparse: bytes) -> None:
    at: i64 = HEADER
    first: i64 = 0
    while at < len(sparse):
        rank, length, at = _run_at(sparse, at)
        if rank and first + length <= REGISTERS:
            for index in range(first, first + length):
                raise_dense(data, index, rank)
        first += length
    if first != REGISTERS:
        raise ReplyError(_CORRUPT)


def describe_runs(data: bytes) -> bytes:
    """In the notation of PFDEBUG DECODE."""
    words: list[bytes] = []
    at: i64 = HEADER
    while at < len(data):
        rank, length, end = _run_at(data, at)
        if rank:
            words.append(b"v:%d,%d" % (rank, length))
        else:
            words.append((b"z:%d" if end == at + 1 else b"Z:%d") % length)
        at = end
    return b" ".join(words)


def _run_at(data: bytes, at: i64) -> tuple[i64, i64, i64]:
    """A run's rank and length, and where the next one starts."""
    code: i64 = data[at]
    if code >= _RANKED:
        return ((code >> 2) & 31) + 1, (code & 3) + 1, at + 1
    if code < _LONG_ZEROS:
        return 0, code + 1, at + 1
    if at + 1 == len(data):
        raise ReplyError(_CORRUPT)
    return 0, ((code & 63) << 8 | i64(data[at + 1])) + 1, at + 2


def _write_run(out: BytesWriter, rank: i64, length: i64) -> None:
    if length == 0:
        return
    if rank:
        out.append(u8(_RANKED | (rank - 1) << 2 | (length - 1)))
    elif length <= _SHORT_ZERO_RUN:
        out.append(u8(length - 1))
    else:
        out.append(u8(_LONG_ZEROS | (length - 1) >> 8))
        out.append(u8((length - 1) & 0xFF))


def _join_runs(data: bytes, at: i64) -> bytes:
    """Merge adjacent runs of equal rank after an edit.

    It looks exactly as far as Redis does, so that the bytes are the same.
    """
    for _run in range(_TIDIED_RUNS):
        if at + 1 >= len(data):
            break
        rank, length, end = _run_at(data, at)
        if rank and data[end] >= _RANKED:
            next_rank, next_length, _end = _run_at(data, end)
            if next_rank == rank and length + next_length <= _RANKED_RUN:
                data = data[:at] + bytes([data[at] + next_length]) + data[end + 1 :]
                continue
        at = end
    return data
