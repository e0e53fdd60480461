"""A zstd dictionary, trained on a sample of one db's values."""

from collections.abc import Callable
from typing import Final, final

import zstandard
from mypy_extensions import i64

_SIZE: Final = 32768
_LEVEL: Final = 3
_TYPICAL_VALUE: Final = 4096  # zstd sizes its tables for this.
_SINGLE_SEGMENT: Final = 0x20


@final
class Dictionary:
    """Its frames have no magic number, dictionary id or checksum: only the size and the data."""

    def __init__(self, trained: zstandard.ZstdCompressionDict) -> None:
        parameters = zstandard.ZstdCompressionParameters.from_level(
            _LEVEL,
            source_size=_TYPICAL_VALUE,
            dict_size=_SIZE,
            format=zstandard.FORMAT_ZSTD1_MAGICLESS,
            write_dict_id=0,
        )
        trained.precompute_compress(compression_params=parameters)
        self.compress: Callable[[bytes], bytes] = zstandard.ZstdCompressor(
            dict_data=trained, compression_params=parameters
        ).compress
        self.expand: Callable[[bytes], bytes] = zstandard.ZstdDecompressor(
            dict_data=trained, format=zstandard.FORMAT_ZSTD1_MAGICLESS
        ).decompress


def train(samples: list[bytes]) -> Dictionary | None:
    """None if zstd can learn nothing from them.

    Its search for the best parameters is left out, so this takes only a few milliseconds.
    """
    try:
        trained = zstandard.train_dictionary(
            _SIZE, [*samples], k=500, d=8, f=16, accel=10, steps=1, split_point=1.0, level=_LEVEL
        )
    except zstandard.ZstdError:
        return None
    return Dictionary(trained)


def plain_size(data: bytes, at: i64) -> i64:
    """The size of the content of the frame that starts at `at` (RFC 8878, section 3.1.1.1)."""
    descriptor: i64 = data[at]
    at += i64(1) if descriptor & _SINGLE_SEGMENT else i64(2)
    width: i64 = 1 << (descriptor >> 6)
    size: i64 = 256 if width == 2 else 0
    for place in range(width):
        size += i64(data[at + place]) << (8 * place)
    return size
