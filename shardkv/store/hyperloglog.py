"""HyperLogLogs, which are strings in Redis's format.

After a header ("HYLL", the encoding, three unused bytes and the last count) come the registers.
Dense ones have six bits each, lowest first. Sparse ones are runs:

    00llllll             up to 64 zeros
    01llllll llllllll    up to 16,384 zeros
    1rrrrrll             up to 4 registers with a rank of up to 32
"""

from typing import Final, cast, final

from librt.strings import BytesWriter, read_i64_le, write_u16_le, write_u32_le
from librt.vecs import vec
from mypy_extensions import i64, u8, u16, u32

from shardkv.protocol.errors import ReplyError
from shardkv.store.cardinality import RANKS, REGISTERS, estimate, register_for
from shardkv.store.database import KEEP_DEADLINE, Database
from shardkv.store.limits import LIMITS
from shardkv.store.text import String, Text, byte_of, editable, length_of, slice_of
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
_BLANK: Final = _MAGIC + bytes(_DENSE_SIZE - len(_MAGIC))

_RANK_MASK: Final = 63
_PAIR_MASK: Final = 4095
_LONG_ZEROS: Final = 0x40
_RANKED: Final = 0x80
_SHORT_ZERO_RUN: Final = 64
_RANKED_RUN: Final = 4
_SPARSE_RANK: Final = 32
_TIDIED_RUNS: Final = 5

# Eight registers fill six bytes, and are handled all at once. They are read as the top of a
# word, so that the last read does not pass the end.
_FIRST_WORD: Final = _HEADER - 2
_GROUPS: Final = 2048
_TOP_BITS: Final = 0x820820820820
_scratch: Final = BytesWriter()


@final
class HyperLogLog:
    """A dense one edits its stored text in place. A sparse one is a copy until `store`."""

    def __init__(self, content: bytes | Text = _EMPTY) -> None:
        if length_of(content) < _HEADER or not _has_magic(content):
            raise ReplyError(_NOT_A_SKETCH)
        self._sparse = b""
        self._dense: Text | None = None
        encoding = byte_of(content, _ENCODING_AT)
        if encoding == _SPARSE:
            self._sparse = content if isinstance(content, bytes) else bytes(content.data)
        elif encoding == _DENSE and length_of(content) == _DENSE_SIZE:
            self._dense = editable(content)
        else:
            raise ReplyError(_NOT_A_SKETCH)

    def is_dense(self) -> bool:
        return self._dense is not None

    def detach(self) -> None:
        """From now on, edit a copy."""
        if self._dense is not None:
            self._dense = self._dense.clone()

    def store(self, db: Database, key: bytes, event: bytes) -> None:
        if self._dense is None:
            db.set_string(key, self._sparse, event, KEEP_DEADLINE)
        else:
            db.changed(key, self._dense, event)

    def add(self, element: bytes) -> bool:
        """Whether a register changed."""
        index, rank = register_for(element)
        return self._raise(index, rank)

    def has_count(self) -> bool:
        return byte_of(self._string(), _HEADER - 1) & _STALE == 0

    def forget_count(self) -> None:
        if self.has_count():
            self._overwrite(_HEADER - 1, bytes([byte_of(self._string(), _HEADER - 1) | _STALE]))

    def count(self) -> int:
        """The estimate, which the header then remembers."""
        if self.has_count():
            return read_i64_le(slice_of(self._string(), _COUNT_AT, _HEADER), 0)
        if self._dense is None:
            count = estimate(_sparse_histogram(self._sparse))
        else:
            count = estimate(_dense_histogram(bytes(self._dense.data)))
        self._overwrite(_COUNT_AT, count.to_bytes(8, "little", signed=True))
        return count

    def make_dense(self) -> None:
        self._dense = self._dense_text()

    def become(self, union: "HyperLogLog") -> None:
        """Take the registers of a union that includes this one. Sparse stays so while it fits."""
        if self._dense is None:
            source = union._dense_text().data
            for index in range(i64(REGISTERS)):
                rank = _dense_rank(source, index)
                if rank:
                    self._raise(index, rank)
        else:
            self._dense.data[_HEADER:] = union._dense_text().data[_HEADER:]
        self.forget_count()

    def registers(self) -> vec[i64]:
        data = self._dense_text().data
        return vec[i64]([_dense_rank(data, index) for index in range(REGISTERS)])

    def describe_runs(self) -> bytes:
        """The runs of a sparse one, in the notation of PFDEBUG DECODE."""
        data = self._sparse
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

    def _string(self) -> String:
        return self._sparse if self._dense is None else self._dense

    def _overwrite(self, at: i64, piece: bytes) -> None:
        if self._dense is None:
            self._sparse = self._sparse[:at] + piece + self._sparse[at + len(piece) :]
        else:
            self._dense.write(at, piece)

    def _dense_text(self) -> Text:
        if self._dense is not None:
            return self._dense
        data = bytearray(self._sparse[:_HEADER] + _BLANK[_HEADER:])
        data[_ENCODING_AT] = _DENSE
        _raise_by_runs(data, self._sparse)
        return Text(data)

    def _raise(self, index: i64, rank: i64) -> bool:
        if self._dense is None:
            changed = self._raise_sparse(index, rank)
        else:
            changed = _raise_dense(self._dense.data, index, rank)
        if changed:
            self.forget_count()
        return changed

    def _raise_sparse(self, index: i64, rank: i64) -> bool:
        data = self._sparse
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
                self._sparse = _join_runs(data[:at] + runs.getvalue() + data[end:], previous)
                return True
        self.make_dense()
        return self._raise(index, rank)


def union_of(sketches: list[HyperLogLog]) -> HyperLogLog:
    """A dense one of its own."""
    merged = _BLANK
    for sketch in sketches:
        if sketch._dense is not None:
            source = bytes(sketch._dense.data)
            merged = source if merged is _BLANK else _dense_maximum(merged, source)
    data = bytearray(merged)
    for sketch in sketches:
        if sketch._dense is None:
            _raise_by_runs(data, sketch._sparse)
    union = HyperLogLog(Text(data))
    union.forget_count()
    return union


def find_hyperloglog(db: Database, key: bytes) -> HyperLogLog | None:
    content = db.find(key, STRING)
    if content is None:
        return None
    return HyperLogLog(content if isinstance(content, bytes) else cast(Text, content))


def _has_magic(string: String) -> bool:
    if isinstance(string, bytes):
        return string.startswith(_MAGIC)
    data = string.data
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


def _lane_maximum(one: i64, other: i64) -> i64:
    different = one ^ other
    # Where the top bits are equal, the borrow from subtracting the rest decides.
    rest_wins = (one | _TOP_BITS) - (other & ~_TOP_BITS)
    one_wins = (rest_wins ^ (different & (one ^ rest_wins))) & _TOP_BITS
    return other ^ (different & ((one_wins << 1) - (one_wins >> 5)))


def _dense_maximum(one: bytes, other: bytes) -> bytes:
    out = _scratch
    out.truncate(0)
    out.write(one[:_HEADER])
    for group in range(i64(_GROUPS)):
        at = _FIRST_WORD + group * 6
        ranks = _lane_maximum(read_i64_le(one, at) >> 16, read_i64_le(other, at) >> 16)
        write_u32_le(out, u32(ranks & 0xFFFFFFFF))
        write_u16_le(out, u16((ranks >> 32) & 0xFFFF))
    return out.getvalue()


def _dense_histogram(data: bytes) -> vec[i64]:
    # Counting registers in pairs halves the additions, and they seldom wait for each other.
    pairs = vec[i64]([0] * (RANKS * RANKS))
    for group in range(i64(_GROUPS)):
        at = _FIRST_WORD + group * 6
        ranks = read_i64_le(data, at) >> 16
        pairs[ranks & _PAIR_MASK] += 1
        pairs[(ranks >> 12) & _PAIR_MASK] += 1
        pairs[(ranks >> 24) & _PAIR_MASK] += 1
        pairs[(ranks >> 36) & _PAIR_MASK] += 1
    histogram = vec[i64]([0] * RANKS)
    uncounted: i64 = _GROUPS * 4
    pair: i64 = 0
    while uncounted:
        count = pairs[pair]
        if count:
            histogram[pair & _RANK_MASK] += count
            histogram[pair >> 6] += count
            uncounted -= count
        pair += 1
    return histogram


def _raise_by_runs(data: bytearray, sparse: bytes) -> None:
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


def _run_at(data: bytes, at: i64) -> tuple[i64, i64, i64]:
    """A run's rank and length, and where the next one starts."""
    code: i64 = data[at]
    if code >= _RANKED:
        return ((code >> 2) & 31) + 1, (code & 3) + 1, at + 1
    if code < _LONG_ZEROS:
        return 0, code + 1, at + 1
    if at + 1 == len(data):
        raise ReplyError(_CORRUPT)
    return 0, ((code & 63) << 8 | data[at + 1]) + 1, at + 2


def _sparse_histogram(data: bytes) -> vec[i64]:
    histogram = vec[i64]([0] * RANKS)
    at: i64 = _HEADER
    covered: i64 = 0
    while at < len(data):
        rank, length, at = _run_at(data, at)
        histogram[rank] += length
        covered += length
    if covered != REGISTERS:
        raise ReplyError(_CORRUPT)
    return histogram


def _find_run(data: bytes, index: i64) -> tuple[i64, i64, i64]:
    """The offsets of a register's run and of the one before, and the run's first register."""
    size: i64 = len(data)
    previous: i64 = _HEADER
    at: i64 = _HEADER
    first: i64 = 0
    while at < size:
        # The lengths of `_run_at`, whose call would be most of this loop's time.
        code: i64 = data[at]
        end = at + 1
        length = (code & 3 if code >= _RANKED else code) + 1
        if code & (_RANKED | _LONG_ZEROS) == _LONG_ZEROS:
            if end == size:
                break
            length = ((code & 63) << 8 | i64(data[end])) + 1
            end += 1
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


def _join_runs(data: bytes, at: i64) -> bytes:
    """Join neighbours of one rank after an edit. Going as far as Redis gives the same bytes."""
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
