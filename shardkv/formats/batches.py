"""The log's framing: each batch of commands follows a line `#length crc [note] check`.

`check` covers the line itself, so a damaged length is never taken for a torn tail.
"""

import re
import zlib
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64, u8

from shardkv.formats.errors import FormatError
from shardkv.formats.source import Source
from shardkv.protocol.numbers import as_int, write_digits

_HEADER_LIMIT: Final = 1023  # redis-check-aof skips comment lines up to this size
_NOTE: Final = re.compile(rb"[ -~]{1,960}")
_TORN_HEADER: Final = re.compile(rb"(?:#[ -~]*\r?)?\0*")
_CHECK_SIZE: Final = 11  # with its space and the line's end
_HEX_DIGITS: Final = b"0123456789abcdef"
_SPACE: Final = 32
_MARK: Final = 35


def batch_header(body: bytes, note: bytes = b"") -> bytes:
    """`note` is up to 960 printable ASCII characters."""
    out = BytesWriter()
    out.append(_MARK)
    write_digits(out, len(body))
    _write_crc(out, body)
    if note:
        if not _NOTE.fullmatch(note):
            raise ValueError("a batch's note must be short and printable")
        out.append(_SPACE)
        out.write(note)
    _write_crc(out, out.getvalue())
    out.write(b"\r\n")
    return out.getvalue()


def _write_crc(out: BytesWriter, data: bytes) -> None:
    crc: i64 = zlib.crc32(data)
    out.append(_SPACE)
    for shift in range(i64(28), -1, -4):
        out.append(u8(_HEX_DIGITS[(crc >> shift) & 15]))


def _crc_text(data: bytes) -> bytes:
    out = BytesWriter()
    _write_crc(out, data)
    return out.getvalue()


@final
class BatchReader:
    def __init__(self, source: Source) -> None:
        self.note = b""  # of the batch just returned
        self.sound_size: i64 = source.position  # where the last whole batch ends
        self.torn = False  # an incomplete batch or NUL padding follows that
        self._source = source

    def next(self) -> bytes | None:
        """The next batch's commands, or None at the end."""
        source = self._source
        if self.torn or not source.remaining():
            return None
        line = source.line(_HEADER_LIMIT)
        fields = line[:-_CHECK_SIZE]
        if line[-_CHECK_SIZE:] != _crc_text(fields) + b"\r\n":
            self._expect_torn(_TORN_HEADER.fullmatch(line) is not None, "corrupt batch header")
            return None
        digits, _, rest = fields.partition(b" ")
        length = as_int(digits[1:])
        if length is None or length < 0:
            raise FormatError(f"corrupt batch header at byte {self.sound_size}")
        if length > source.remaining():
            self.torn = True
            return None
        body = source.take(length)
        if _crc_text(body)[1:] != rest[:8]:
            # Commands never end in NUL: the file grew, and its data did not reach the disk.
            self._expect_torn(body.endswith(b"\0"), "checksum mismatch")
            return None
        self.note = rest[9:]
        self.sound_size = source.position
        return body

    def _expect_torn(self, plausible: bool, otherwise: str) -> None:
        if not plausible or not self._source.only_padding_left():
            raise FormatError(f"{otherwise} at byte {self.sound_size}")
        self.torn = True
