"""Writing RDB files, and joining those of several shards into one."""

from collections.abc import Iterator, Sequence
from typing import Final, final

from librt.strings import BytesWriter, write_i64_le
from mypy_extensions import i64, u8

from shardkv.formats.rdb import codes as rdb
from shardkv.formats.rdb.checksum import CHECKSUM_SIZE, checksum_bytes, combine, crc64
from shardkv.formats.rdb.encoding import read_string, write_length, write_string
from shardkv.formats.rdb.reader import read_version, verify_checksum
from shardkv.formats.rdb.value_writer import type_of, write_value
from shardkv.formats.snapshot_writer import SnapshotWriter
from shardkv.formats.source import Source
from shardkv.store.snapshot import Part, Snapshot
from shardkv.store.value import Entry

_END: Final = bytes([rdb.OP_END])
_TRAILER_SIZE: Final = 1 + CHECKSUM_SIZE
_SLICE: Final = 256 * 1024


def write_functions(out: BytesWriter, functions: list[bytes]) -> None:
    for code in functions:
        out.append(rdb.OP_FUNCTION)
        write_string(out, code, True)


@final
class RdbWriter(SnapshotWriter):
    """Once all the output is written, the caller writes `header_patch` over the start of the file.

    The patch is empty unless a value was found that needs a later version of the format.
    """

    def __init__(
        self, snapshot: Snapshot, functions: list[bytes], compress: bool, checksum: bool
    ) -> None:
        super().__init__(snapshot)
        self.header_patch = b""
        self._compress = compress
        self._checksum = checksum
        self._sized: set[Part] = set()
        self._unsent_header = rdb.header_for(rdb.USUAL_VERSION)
        self._body_crc = 0  # The header is added to the CRC last, since it may yet be patched.
        self._body_size = 0
        write_functions(self._out, functions)

    def _select(self, part: Part) -> None:
        out = self._out
        out.append(rdb.OP_SELECT)
        write_length(out, part.db)
        if part not in self._sized:
            self._sized.add(part)
            out.append(rdb.OP_TABLE_SIZES)
            write_length(out, part.keys)
            write_length(out, part.deadlines)

    def _write_entry(self, entry: Entry) -> Iterator[None] | None:
        out = self._out
        if entry.deadline:
            out.append(rdb.OP_DEADLINE)
            write_i64_le(out, entry.deadline)
        rdb_type = type_of(entry.kind, entry.content)
        if rdb_type > rdb.TYPE_STREAM:
            # Headers compare as their versions do.
            self.header_patch = max(self.header_patch, rdb.header_for(rdb.version_for(rdb_type)))
        out.append(u8(rdb_type))
        write_string(out, entry.key)
        return write_value(out, entry.kind, entry.content, self._compress)

    def _prepare(self, piece: bytes, is_last: bool) -> bytes:
        if is_last:
            piece += _END
        if self._checksum:
            self._body_crc = crc64(piece, self._body_crc)
            self._body_size += len(piece)
        if is_last:
            header = self.header_patch or rdb.header_for(rdb.USUAL_VERSION)
            crc = combine(crc64(header), self._body_crc, self._body_size)
            piece += checksum_bytes(crc if self._checksum else 0)
        if self._unsent_header:
            piece = self._unsent_header + piece
            self._unsent_header = b""
        return piece


@final
class JoinedRdb:
    """An iterator over the chunks of a file of `size` bytes."""

    def __init__(self, size: int, pieces: Iterator[bytes]) -> None:
        self.size = size
        self._pieces = pieces

    def __iter__(self) -> "JoinedRdb":
        return self

    def __next__(self) -> bytes:
        return next(self._pieces)


def join_rdbs(
    sources: list[Source],
    fields: Sequence[tuple[bytes, bytes]] = (),
    functions: Sequence[bytes] = (),
    last_db: int = 0,
) -> JoinedRdb:
    """Join files that RdbWriter wrote, verifying each, and add auxiliary fields and libraries.

    Each library appears once. `last_db` is named even if it is empty, so that a server which lacks
    that db refuses the file.
    """
    version: i64 = rdb.USUAL_VERSION
    codes = list(functions)
    size = _TRAILER_SIZE
    for source in sources:
        version = max(version, read_version(source))
        while source.peek(1) == bytes([rdb.OP_FUNCTION]):
            source.byte()
            codes.append(read_string(source))
        size += source.remaining() - _TRAILER_SIZE
    start = BytesWriter()
    start.write(rdb.header_for(version))
    for name, value in fields:
        start.append(rdb.OP_AUXILIARY)
        write_string(start, name)
        write_string(start, value, True)
    write_functions(start, list(dict.fromkeys(codes)))
    if last_db:
        start.append(rdb.OP_SELECT)
        write_length(start, last_db)
    return JoinedRdb(size + len(start), _joined_pieces(start.getvalue(), sources))


def _joined_pieces(start: bytes, sources: list[Source]) -> Iterator[bytes]:
    crc = crc64(start)
    yield start
    for source in sources:
        while source.remaining() > _TRAILER_SIZE:
            piece = source.take(min(source.remaining() - _TRAILER_SIZE, i64(_SLICE)))
            crc = crc64(piece, crc)
            yield piece
        if source.byte() != rdb.OP_END:
            raise source.corrupt("the end mark is missing")
        verify_checksum(source)
    yield _END + checksum_bytes(crc64(_END, crc))
