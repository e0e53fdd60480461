"""HyperLogLogs, which are strings in Redis's format.

After a header ("HYLL", the encoding, three unused bytes and the last count) come the registers.
Dense ones have six bits each, lowest first. Sparse ones are runs:

    00llllll             up to 64 zeros
    01llllll llllllll    up to 16,384 zeros
    1rrrrrll             up to 4 registers with a rank of up to 32
"""

from typing import Final, cast, final

from librt.strings import BytesWriter, read_i64_le, read_u16_le, read_u32_le
from librt.vecs import vec
from mypy_extensions import i64, u8

from shardkv.protocol.errors import ReplyError
from shardkv.store.cardinality import RANKS, REGISTERS, estimate, register_for
from shardkv.store.database import KEEP_DEADLINE, Database
from shardkv.store.limits import LIMITS
from shardkv.store.text import Text
from shardkv.store.value import STRING

_NOT_A_SKETCH: Final = b"WRONGTYPE Key is not a valid HyperLogLog string value."
_CORRUPT: Final = b"INVALIDOBJ Corrupted HLL object detected"

_MAGIC: Final = b"HYLL"
_ENCODING_AT: Final = 4
_COUNT_AT: Final = 8
_HEADER: Final = 16
_STALE: Final = 0x80  # in the header's last byte: the count is out of date
_DENSE: Final = 0
_SPARSE: Final = 1
_DENSE_SIZE: Final = 12304
_EMPTY: Final = b"HYLL\x01" + bytes(11) + b"\x7f\xff"

_RANK_MASK: Final = 63
_LONG_ZEROS: Final = 0x40
_RANKED: Final = 0x80
_SHORT_ZERO_RUN: Final = 64
_RANKED_RUN: Final = 4
_SPARSE_RANK: Final = 32
_TIDIED_RUNS: Final = 5

# Every other register of eight, which leaves room above each to compare them all at once.
_LANES: Final = 0x03F03F03F03F
_LANE_CARRIES: Final = 0x040040040040


@final
class HyperLogLog:
    """A dense one edits its stored text in place. A sparse one is a copy until `store`."""

    def __init__(self, content: bytes | Text = _EMPTY) -> None:
        self._text = Text(bytearray(content)) if isinstance(content, bytes) else content
        data = self._text.data
        if len(data) < _HEADER or not _has_magic(data) or data[_ENCODING_AT] > _SPARSE:
            raise ReplyError(_NOT_A_SKETCH)
        if self.is_dense() and len(data) != _DENSE_SIZE:
            raise ReplyError(_NOT_A_SKETCH)
        if not self.is_dense() and self._text is content:
            self.detach()  # an edit may come upon corruption, and must then leave no trace

    def is_dense(self) -> bool:
        return self._text.data[_ENCODING_AT] == _DENSE

    def detach(self) -> None:
        """From now on, edit a copy."""
        self._text = self._text.clone()

    def store(self, db: Database, key: bytes, event: bytes) -> None:
        if self.is_dense():
            db.changed(key, self._text, event)
        else:
            db.set_string(key, bytes(self._text.data), event, KEEP_DEADLINE)

    def add(self, element: bytes) -> bool:
        """Whether a register changed."""
        index, rank = register_for(element)
        return self._raise(index, rank)

    def has_count(self) -> bool:
        return self._text.data[_HEADER - 1] & _STALE == 0

    def forget_count(self) -> None:
        data = self._text.data
        data[_HEADER - 1] = data[_HEADER - 1] | _STALE  # `|=` would compile to generic calls

    def count(self) -> int:
        """The estimate, which the header then remembers."""
        data = self._text.data
        if self.has_count():
            return read_i64_le(bytes(data[_COUNT_AT:_HEADER]), 0)
        count = estimate(self._histogram())
        data[_COUNT_AT:_HEADER] = count.to_bytes(8, "little", signed=True)
        return count

    def make_dense(self) -> None:
        if self.is_dense():
            return
        dense = self._text.data[:_HEADER] + bytes(_DENSE_SIZE - _HEADER)
        dense[_ENCODING_AT] = _DENSE
        _raise_by_runs(dense, self._text.data)
        self._text = Text(dense)

    def absorb(self, other: "HyperLogLog") -> None:
        """Become the union of the two. A sparse one stays so while it is small enough."""
        source = other._text.data
        if not self.is_dense():
            ranks = other.registers()
            for index in range(REGISTERS):
                if ranks[index]:
                    self._raise(index, ranks[index])
        elif other.is_dense():
            _raise_by_dense(self._text.data, bytes(source))
        else:
            _raise_by_runs(self._text.data, source)
        self.forget_count()

    def registers(self) -> vec[i64]:
        dense = HyperLogLog(self._text)
        dense.make_dense()
        data = dense._text.data
        return vec[i64]([_dense_rank(data, index) for index in range(REGISTERS)])

    def describe_runs(self) -> bytes:
        """The runs of a sparse one, in the notation of PFDEBUG DECODE."""
        data = self._text.data
        words: list[bytes] = []
        at: i64 = _HEADER
        while at < len(data):
            rank, length, end = _run_at(data, at)
            if rank:
                words.append(b"v:%d,%d" % (rank, length))
            else:
                words.append((b"z:%d" if end == at + 1 else b"Z:%d") % length)
            at = end
        return b" ".join(words)

    def _raise(self, index: i64, rank: i64) -> bool:
        if self.is_dense():
            changed = _raise_dense(self._text.data, index, rank)
        else:
            changed = self._raise_sparse(index, rank)
        if changed:
            self.forget_count()
        return changed

    def _raise_sparse(self, index: i64, rank: i64) -> bool:
        data = self._text.data
        if rank <= _SPARSE_RANK:
            previous, at, first = _find_run(data, index)
            old_rank, length, end = _run_at(data, at)
            if old_rank >= rank:
                return False
            runs = BytesWriter()
            _write_run(runs, old_rank, index - first)
            _write_run(runs, rank, 1)
            _write_run(runs, old_rank, first + length - index - 1)
            growth = len(runs) - (end - at)
            if growth <= 0 or len(data) + growth <= LIMITS.hll_sparse_bytes:
                data[at:end] = runs.getvalue()
                _join_runs(data, previous)
                return True
        self.make_dense()
        return _raise_dense(self._text.data, index, rank)

    def _histogram(self) -> vec[i64]:
        data = self._text.data
        histogram = vec[i64]([0] * RANKS)
        at: i64 = _HEADER
        if self.is_dense():
            frozen = bytes(data)
            while at < _DENSE_SIZE:
                ranks = _eight_ranks(frozen, at)
                for _ in range(8):
                    histogram[ranks & _RANK_MASK] += 1
                    ranks >>= 6
                at += 6
            return histogram
        covered: i64 = 0
        while at < len(data):
            rank, length, at = _run_at(data, at)
            histogram[rank] += length
            covered += length
        if covered != REGISTERS:
            raise ReplyError(_CORRUPT)
        return histogram


def find_hyperloglog(db: Database, key: bytes) -> HyperLogLog | None:
    content = db.find(key, STRING)
    if content is None:
        return None
    return HyperLogLog(content if isinstance(content, bytes) else cast(Text, content))


def _has_magic(data: bytearray) -> bool:
    first_half = data[0] == _MAGIC[0] and data[1] == _MAGIC[1]
    return first_half and data[2] == _MAGIC[2] and data[3] == _MAGIC[3]


# Dense registers


def _dense_rank(data: bytearray, index: i64) -> i64:
    at = _HEADER + (index * 6 >> 3)
    shift = index * 6 & 7
    bits: i64 = data[at]
    if shift > 2:
        bits |= i64(data[at + 1]) << 8
    return (bits >> shift) & _RANK_MASK


def _raise_dense(data: bytearray, index: i64, rank: i64) -> bool:
    old_rank = _dense_rank(data, index)
    if old_rank >= rank:
        return False
    at = _HEADER + (index * 6 >> 3)
    flipped = (old_rank ^ rank) << (index * 6 & 7)
    data[at] = data[at] ^ (flipped & 0xFF)
    if flipped > 0xFF:
        data[at + 1] = data[at + 1] ^ (flipped >> 8)
    return True


def _eight_ranks(data: bytes, at: i64) -> i64:
    return i64(read_u32_le(data, at)) | i64(read_u16_le(data, at + 4)) << 32


def _lane_maximum(one: i64, other: i64) -> i64:
    one &= _LANES
    other &= _LANES
    carries = ((one | _LANE_CARRIES) - other) & _LANE_CARRIES
    one_wins = carries - (carries >> 6)
    return (one & one_wins) | (other & ~one_wins)


def _raise_by_dense(data: bytearray, source: bytes) -> None:
    before = bytes(data)
    for at in range(i64(_HEADER), _DENSE_SIZE, 6):
        ours = _eight_ranks(before, at)
        theirs = _eight_ranks(source, at)
        ranks = _lane_maximum(ours, theirs) | _lane_maximum(ours >> 6, theirs >> 6) << 6
        if ranks != ours:
            for offset in range(i64(6)):
                data[at + offset] = (ranks >> 8 * offset) & 0xFF


def _raise_by_runs(data: bytearray, sparse: bytearray) -> None:
    at: i64 = _HEADER
    first: i64 = 0
    while at < len(sparse):
        rank, length, at = _run_at(sparse, at)
        if rank and first + length <= REGISTERS:
            for index in range(first, first + length):
                _raise_dense(data, index, rank)
        first += length
    if first != REGISTERS:
        raise ReplyError(_CORRUPT)


# Sparse registers


def _run_at(data: bytearray, at: i64) -> tuple[i64, i64, i64]:
    """A run's rank and length, and where the next one starts."""
    code: i64 = data[at]
    if code >= _RANKED:
        return ((code >> 2) & 31) + 1, (code & 3) + 1, at + 1
    if code < _LONG_ZEROS:
        return 0, code + 1, at + 1
    if at + 1 == len(data):
        raise ReplyError(_CORRUPT)
    return 0, ((code & 63) << 8 | data[at + 1]) + 1, at + 2


def _find_run(data: bytearray, index: i64) -> tuple[i64, i64, i64]:
    """The offsets of a register's run and of the one before, and the run's first register."""
    size: i64 = len(data)
    previous: i64 = _HEADER
    at: i64 = _HEADER
    first: i64 = 0
    while at < size:
        _, length, end = _run_at(data, at)
        if index < first + length:
            return previous, at, first
        previous = at
        at = end
        first += length
    raise ReplyError(_CORRUPT)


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


def _join_runs(data: bytearray, at: i64) -> None:
    """Join neighbours of one rank after an edit. Going as far as Redis gives the same bytes."""
    for _ in range(_TIDIED_RUNS):
        if at + 1 >= len(data):
            return
        rank, length, end = _run_at(data, at)
        if rank and data[end] >= _RANKED:
            next_rank, next_length, _end = _run_at(data, end)
            if next_rank == rank and length + next_length <= _RANKED_RUN:
                data[at] += next_length
                del data[end]
                continue
        at = end
