"""A dense HyperLogLog's registers: six bits each, lowest first."""

from typing import Final

from librt.strings import read_i64_le
from librt.vecs import append, pop, vec
from mypy_extensions import i64, u8, u16

from shardkv.store.types.hyperloglog.estimator import HEADER, RANKS, REGISTERS

DENSE_SIZE: Final = 12304

_RANK_MASK: Final = 63
_PAIR_MASK: Final = 4095
_GROUPS: Final = 2048  # Groups of eight registers, each of which fills six bytes.
_NO_PAIRS: Final = vec[u16]([0] * (RANKS * RANKS))

# Every byte holds parts of two registers. Its lower part is the top of one, or the whole.
# Its upper part is the bottom of a register whose top is in the next byte, or a whole one.
_PADDED_SIZE: Final = DENSE_SIZE + 1
_LOWER_PARTS: Final = vec[u8](bytes(HEADER) + b"\x3f\x0f\x03" * (REGISTERS // 4))
_TOPS_IN_NEXT: Final = vec[u8](bytes(HEADER) + b"\x0f\x03\x00" * (REGISTERS // 4))


def dense_rank(data: bytearray, index: i64) -> i64:
    at = HEADER + (index * 6 >> 3)
    shift = index * 6 & 7
    bits: i64 = data[at]
    if shift > 2:
        bits |= i64(data[at + 1]) << 8
    return (bits >> shift) & _RANK_MASK


def raise_dense(data: bytearray, index: i64, rank: i64) -> bool:
    old_rank = dense_rank(data, index)
    if old_rank >= rank:
        return False
    at = HEADER + (index * 6 >> 3)
    flipped = (old_rank ^ rank) << (index * 6 & 7)
    data[at] = data[at] ^ (flipped & 0xFF)
    if flipped > 0xFF:
        data[at + 1] = data[at + 1] ^ (flipped >> 8)
    return True


def next_ranked(data: bytes, index: i64) -> i64:
    """The first register from `index` on that is not zero, or REGISTERS."""
    while index < REGISTERS:
        ranks = _group(data, index >> 3) >> (index & 7) * 6
        if ranks & _RANK_MASK:
            break
        index = index + 1 if ranks else (index | 7) + 1
    return index


def dense_histogram(data: bytes) -> vec[i64]:
    """How many registers have each rank."""
    # Counting registers in pairs halves the additions, and they seldom depend on each other.
    pairs = _NO_PAIRS[:]
    uncounted: i64 = 0
    for group in range(i64(_GROUPS)):
        ranks = _group(data, group)
        if ranks:
            pairs[ranks & _PAIR_MASK] += 1
            pairs[(ranks >> 12) & _PAIR_MASK] += 1
            pairs[(ranks >> 24) & _PAIR_MASK] += 1
            pairs[(ranks >> 36) & _PAIR_MASK] += 1
            uncounted += 4
    histogram = vec[i64]([0] * RANKS)
    histogram[0] = REGISTERS - uncounted * 2
    pair: i64 = 0
    while uncounted:
        count = i64(pairs[pair])
        if count:
            histogram[pair & _RANK_MASK] += count
            histogram[pair >> 6] += count
            uncounted -= count
        pair += 1
    return histogram


def dense_maximum(sketches: list[bytearray]) -> bytearray:
    """A dense HyperLogLog with each register's highest rank, and the header of the first."""
    merged = _padded(sketches[0])
    for at in range(i64(1), i64(len(sketches))):
        _raise_all(merged, _padded(sketches[at]))
    return bytearray(pop(merged)[0])


def _group(data: bytes, group: i64) -> i64:
    """A group's six bytes. They are read as the top of a word, so as not to read past the end."""
    return (read_i64_le(data, HEADER - 2 + group * 6) >> 16) & 0xFFFFFFFFFFFF


def _padded(data: bytearray) -> vec[u8]:
    return append(vec[u8](data, capacity=_PADDED_SIZE), 0)


def _raise_all(ours: vec[u8], theirs: vec[u8]) -> None:
    """Every byte gets the same steps, so that the C compiler can use vector instructions."""
    lower_parts = _LOWER_PARTS
    tops_in_next = _TOPS_IN_NEXT
    # Known lengths let the compiler drop the range checks, which would prevent vectorising.
    assert len(ours) == _PADDED_SIZE and len(theirs) == _PADDED_SIZE
    assert len(lower_parts) == DENSE_SIZE and len(tops_in_next) == DENSE_SIZE
    for at in range(i64(HEADER), i64(DENSE_SIZE)):
        lower = lower_parts[at]
        our_byte = ours[at]
        their_byte = theirs[at]
        # Where a difference of tops is negative, its ones cover the upper part.
        lead = (ours[at + 1] & tops_in_next[at]) - (theirs[at + 1] & tops_in_next[at])
        upper = max(our_byte & ~lead, their_byte & ~-lead) & ~lower
        ours[at] = upper | max(our_byte & lower, their_byte & lower)
