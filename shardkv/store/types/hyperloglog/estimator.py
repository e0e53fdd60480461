"""The arithmetic of HyperLogLog. It uses Redis's hash and estimator, so that counts are equal."""

import math
from typing import Final

from librt.strings import read_u64_le
from librt.vecs import vec
from mypy_extensions import i64, u64

HEADER: Final = 16  # The bytes before the registers, in either encoding.
REGISTERS: Final = 16384
RANKS: Final = 64  # A register has six bits.

_INDEX_BITS: Final = 14
_RANK_BITS: Final = 50
_SEED: Final = 0xADC83B19
_MULTIPLIER: Final[u64] = 0xC6A4A7935BD1E995
_WORD: Final[u64] = 0xFFFFFFFFFFFFFFFF
_ALPHA: Final = 0.721347520444481703680  # 1 / (2 ln 2)
_TOO_MANY: Final = 9223372036854775808.0


def register_for(element: bytes) -> tuple[i64, i64]:
    """Which register an element falls in, and the rank that it raises it to."""
    bits = _murmur64a(element)
    index = i64(bits & (REGISTERS - 1))
    rest = i64(bits >> _INDEX_BITS) | (1 << _RANK_BITS)
    rank: i64 = 1
    while rest & 1 == 0:
        rank += 1
        rest >>= 1
    return index, rank


def estimate(histogram: vec[i64]) -> int:
    """Ertl's improved estimator (arXiv:1702.01284), given how many registers have each rank."""
    registers = float(REGISTERS)
    total = registers * _tau((registers - float(histogram[_RANK_BITS + 1])) / registers)
    for rank in range(_RANK_BITS, 0, -1):
        total = (total + float(histogram[rank])) * 0.5
    total += registers * _sigma(float(histogram[0]) / registers)
    count = _ALPHA * registers * registers / total if total else math.inf
    if count >= _TOO_MANY:
        return -int(_TOO_MANY)  # Only forged registers get here. Redis overflows to this on x86.
    whole = int(count)
    return whole + 1 if count - whole >= 0.5 else whole


def _murmur64a(data: bytes) -> u64:
    size: i64 = len(data)
    state: u64 = _scramble(u64(size)) ^ _SEED
    at: i64 = 0
    while at + 8 <= size:
        word = _scramble(read_u64_le(data, at))
        state = _scramble(state ^ _scramble(word ^ (word >> 47)))
        at += 8
    if at < size:
        for offset in range(size - at):
            state ^= u64(data[at + offset]) << u64(8 * offset)
        state = _scramble(state)
    state = _scramble(state ^ (state >> 47))
    return state ^ (state >> 47)


def _scramble(word: u64) -> u64:
    # When this is interpreted, the product does not wrap by itself.
    return (word * _MULTIPLIER) & _WORD


def _sigma(share: float) -> float:
    if share == 1.0:
        return math.inf
    total = share
    weight = 1.0
    while True:
        share *= share
        previous = total
        total += share * weight
        weight += weight
        if total == previous:
            return total


def _tau(share: float) -> float:
    if share == 0.0 or share == 1.0:
        return 0.0
    total = 1.0 - share
    weight = 1.0
    while True:
        share = math.sqrt(share)
        previous = total
        weight *= 0.5
        total -= (1.0 - share) * (1.0 - share) * weight
        if total == previous:
            return total / 3.0
