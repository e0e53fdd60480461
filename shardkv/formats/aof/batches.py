"""The log's framing: each batch of commands follows a line `#length crc [=stamp] [note] check`.

`crc` covers the commands. `check` covers the line itself, so a damaged length is never taken for a
torn tail. The stamp is `sequence,time`. A reader ignores any further fields after another comma,
so a later version can add some. Bases and the logs of format 1 have no stamps.
"""

import re
from collections.abc import Iterator
from typing import Final, final
from zlib import crc32

from librt.strings import BytesWriter
from mypy_extensions import i64, u8

from shardkv.formats.errors import Fault, FormatError
from shardkv.formats.source import Source
from shardkv.protocol.numbers import as_int, write_digits

_HEADER_LIMIT: Final = 1023  # redis-check-aof skips comment lines up to this size.
_NOTE: Final = re.compile(rb"(?!=)[ -~]{1,900}")
_TORN_HEADER: Final = re.compile(rb"(?:#[ -~]*\r?)?\0*")
_CRC_SIZE: Final = 9  # This includes the space before it.
_RUN_SIZE: Final = 32768
_HEX_DIGITS: Final = b"0123456789abcdef"
_SPACE: Final = 32
_MARK: Final = 35
_COMMA: Final = 44
_EQUALS: Final = 61


def batch_header(body: bytes, annotation: bytes = b"") -> bytes:
    return header_of_pieces([body], annotation)


def header_of_pieces(
    body: list[bytes], annotation: bytes, sequence: i64 = 0, time: i64 = 0
) -> bytes:
    """`annotation` is up to 900 printable ASCII characters. With no time there is no stamp."""
    size: i64 = 0
    crc: i64 = 0
    for piece in body:
        size += len(piece)
        crc = crc32(piece, crc)
    out = BytesWriter()
    out.append(_MARK)
    write_digits(out, size)
    _write_crc(out, crc)
    if time:
        out.append(_SPACE)
        out.append(_EQUALS)
        write_digits(out, sequence)
        out.append(_COMMA)
        write_digits(out, time)
    if len(annotation):
        if not _NOTE.fullmatch(annotation):
            raise ValueError("a batch's note must be short and printable")
        out.append(_SPACE)
        out.write(annotation)
    _write_crc(out, crc32(out.getvalue()))
    out.write(b"\r\n")
    return out.getvalue()


def read_stamp(stamp: bytes) -> tuple[int, int]:
    """A batch's sequence number and its time in Unix milliseconds. Both are 0 if it has none."""
    fields = stamp.split(b",") + [b""]
    return as_int(fields[0]) or 0, as_int(fields[1]) or 0


def _write_crc(out: BytesWriter, crc: i64) -> None:
    out.append(_SPACE)
    for shift in range(i64(28), -1, -4):
        out.append(u8(_HEX_DIGITS[(crc >> shift) & 15]))


def _has_crc_at(line: bytes, at: i64, data: bytes) -> bool:
    crc: i64 = crc32(data)
    for place in range(i64(8)):
        if line[at + 8 - place] != _HEX_DIGITS[(crc >> (place * 4)) & 15]:
            return False
    return line[at] == _SPACE


@final
class BatchReader:
    def __init__(self, source: Source) -> None:
        self.annotation = b""  # This and the stamp belong to the batch that was just returned.
        self.stamp = b""
        self.sound_size: i64 = source.position  # Where the last whole batch ends.
        self.torn = False  # An incomplete batch or NUL padding follows the last whole one.
        self._source = source

    def next(self) -> bytes | None:
        """The next batch's commands, or None at the end."""
        source = self._source
        if self.torn or not source.remaining():
            return None
        line = source.line(_HEADER_LIMIT)
        end = i64(len(line)) - _CRC_SIZE - 2  # The line's own CRC covers it up to here.
        if end < 0 or not line.endswith(b"\r\n") or not _has_crc_at(line, end, line[:end]):
            self._expect_torn(_TORN_HEADER.fullmatch(line) is not None, "corrupt batch header")
            return None
        space: i64 = 0
        while line[space] != _SPACE:
            space += 1
        length = as_int(line[1:space])
        if length is None or length < 0 or space + _CRC_SIZE > end:
            raise FormatError(f"corrupt batch header at byte {self.sound_size}")
        if length > source.remaining():
            self.torn = True
            return None
        body = source.take(length)
        if not _has_crc_at(line, space, body):
            # Commands never end in NUL: the file grew, and its data did not reach the disk.
            self._expect_torn(body.endswith(b"\0"), "checksum mismatch", Fault.CHECKSUM)
            return None
        at = space + _CRC_SIZE  # From here on, it is at the space before the next field.
        self.stamp = b""
        if line[at + 1] == _EQUALS:
            stamp_start = at = at + 2
            while at < end and line[at] != _SPACE:
                at += 1
            self.stamp = line[stamp_start:at]
        self.annotation = line[at + 1 : end] if at < end else b""
        self.sound_size = source.position
        return body

    def _expect_torn(self, plausible: bool, otherwise: str, kind: Fault = Fault.CORRUPT) -> None:
        if not plausible or not self._source.only_padding_left():
            raise FormatError(f"{otherwise} at byte {self.sound_size}", kind)
        self.torn = True


@final
class Run:
    """One batch, or several small ones that have no note."""

    def __init__(self, start: i64, annotation: bytes) -> None:
        self.start = start
        self.annotation = annotation
        self.bodies: list[bytes] = []
        self.last_stamp = b""
        self.is_last = False


def read_runs(reader: BatchReader) -> Iterator[Run]:
    """Every sound batch is given before any damage is raised."""
    run: Run | None = None
    damage: FormatError | None = None
    while True:
        start = reader.sound_size
        try:
            body = reader.next()
        except FormatError as error:
            body, damage = None, error
        if body is None:
            break
        if run is not None and (
            len(run.annotation)
            or len(reader.annotation)
            or reader.sound_size - run.start > _RUN_SIZE
        ):
            yield run
            run = None
        if run is None:
            run = Run(start, reader.annotation)
        run.bodies.append(body)
        run.last_stamp = reader.stamp
    if run is not None:
        run.is_last = damage is None
        yield run
    if damage is not None:
        raise damage
