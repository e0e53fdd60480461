"""The hash function of tables: NH under a secret key, then mixed down to 32 bits.

NH is universal, so nobody can choose keys that collide without knowing the secret. Unlike
`hash`, it reads a key where it lies in a buffer, and makes no object of the result.
"""

import os
from typing import Final

from librt.strings import read_i32_le, read_i64_le
from mypy_extensions import i64

_LOW: Final = 0xFFFFFFFF
_LONGEST: Final = 256
_MIXER: Final = 0x2545F4914F6CDD1D
_SECRET: Final = os.urandom(_LONGEST)


def hash_of(data: bytes, start: i64, size: i64) -> i64:
    """The hash code of `data[start : start + size]`.

    Every shift is masked, so the result is the same compiled, where i64 wraps, and interpreted.
    """
    if size > _LONGEST:
        return hash(data[start : start + size]) & _LOW
    secret = _SECRET
    total = size
    at: i64 = 0
    while at + 8 < size:
        total += _term(read_i64_le(data, start + at), read_i64_le(secret, at))
        at += 8
    last: i64 = 0
    if size >= 8:
        last = read_i64_le(data, start + size - 8)
    elif size >= 4:
        last = i64(read_i32_le(data, start)) << 32 | i64(read_i32_le(data, start + size - 4)) & _LOW
    elif size:
        last = i64(data[start]) << 16 | i64(data[start + (size >> 1)]) << 8
        last |= i64(data[start + size - 1])
    total += _term(last, read_i64_le(secret, at))
    total = (total ^ (total >> 32) & _LOW) * _MIXER
    return (total >> 32) & _LOW


def _term(word: i64, secret: i64) -> i64:
    return ((word + secret) & _LOW) * (((word >> 32) + (secret >> 32)) & _LOW)
