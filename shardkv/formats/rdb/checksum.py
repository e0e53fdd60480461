"""The CRC-64 that ends RDB files and DUMP payloads."""

from typing import Final

import anycrc

_MODEL: Final = anycrc.Model("CRC64-REDIS")
_calculate: Final = _MODEL.calc  # Bound once, to save a lookup at each call.
CHECKSUM_SIZE: Final = 8


def crc64(data: bytes, so_far: int = 0) -> int:
    crc: int = _calculate(data, so_far)
    return crc


def combine(first: int, second: int, second_size: int) -> int:
    """The CRC of two byte strings end to end, given the CRC of each."""
    crc: int = _MODEL.combine(first, second, second_size)
    return crc


def checksum_bytes(crc: int) -> bytes:
    return crc.to_bytes(CHECKSUM_SIZE, "little")
