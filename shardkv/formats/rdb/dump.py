"""The payloads of DUMP and FUNCTION DUMP: RDB values, then a version and a checksum."""

from typing import Final

from librt.strings import BytesWriter, read_u16_le, write_u16_le
from mypy_extensions import i64, u8, u16

from shardkv.formats.errors import FormatError
from shardkv.formats.rdb import codes as rdb
from shardkv.formats.rdb.checksum import CHECKSUM_SIZE, checksum_bytes, crc64
from shardkv.formats.rdb.encoding import read_string
from shardkv.formats.rdb.value_reader import ValueReader
from shardkv.formats.rdb.value_writer import type_of, write_value
from shardkv.formats.rdb.writer import write_functions
from shardkv.formats.source import Source, source_of
from shardkv.formats.value_chunks import string_data
from shardkv.protocol.numbers import format_int
from shardkv.store.journal import Journal
from shardkv.store.limits import Limits
from shardkv.store.value import STRING, Entry, Value

_FOOTER_SIZE: Final = 2 + CHECKSUM_SIZE


class FooterError(FormatError):
    """The payload was refused before its content was looked at."""


def dump_value(kind: i64, content: bytes | Value) -> bytes:
    out = BytesWriter()
    rdb_type = type_of(kind, content)
    out.append(u8(rdb_type))
    rest = write_value(out, kind, content, True)
    if rest is not None:
        for _ in rest:
            pass
    return _with_footer(out, rdb.version_for(rdb_type))


def restore_value(payload: bytes, limits: Limits) -> tuple[i64, bytes | Value]:
    """Parse a DUMP payload into a kind and a content. Raises FormatError."""
    source, version = _open(payload)
    rdb_type = source.byte()
    kind: i64 = STRING
    content: bytes | Value
    if rdb_type == rdb.TYPE_STRING:
        content = read_string(source)
    else:
        reader = ValueReader(source, rdb_type, version, limits)
        while reader.step():
            pass
        if reader.value.is_gone():
            raise source.corrupt("an empty collection")
        kind = reader.value.kind
        content = reader.value
    if source.remaining():
        raise source.corrupt("more follows the value")
    return kind, content


def dump_functions(codes: list[bytes]) -> bytes:
    out = BytesWriter()
    write_functions(out, codes)
    return _with_footer(out, rdb.USUAL_VERSION)


def restore_functions(payload: bytes) -> list[bytes]:
    source, _ = _open(payload)
    codes: list[bytes] = []
    while source.remaining():
        if source.byte() != rdb.OP_FUNCTION:
            raise FormatError("given type is not a function")
        codes.append(read_string(source))
    return codes


def log_entry(journal: Journal, db: i64, entry: Entry) -> None:
    """Log one command that recreates the entry."""
    if not journal.wants(db):
        return
    if entry.kind == STRING:
        data = bytes(string_data(entry.content))
        journal.record(db, b"SET", set_arguments(entry.key, data, entry.deadline))
    else:
        payload = dump_value(entry.kind, entry.content)
        args = [entry.key, format_int(entry.deadline), payload, b"ABSTTL", b"REPLACE"]
        journal.record(db, b"RESTORE", args)


def set_arguments(key: bytes, data: bytes, deadline: i64) -> list[bytes]:
    return [key, data, b"PXAT", format_int(deadline)] if deadline else [key, data]


def _with_footer(out: BytesWriter, version: i64) -> bytes:
    write_u16_le(out, u16(version))
    payload = out.getvalue()
    return payload + checksum_bytes(crc64(payload))


def _open(payload: bytes) -> tuple[Source, i64]:
    if len(payload) >= _FOOTER_SIZE:
        version = i64(read_u16_le(payload, len(payload) - _FOOTER_SIZE))
        # Data followed by its own CRC has a CRC of zero.
        if rdb.is_known_version(version) and crc64(payload) == 0:
            return source_of(payload[:-_FOOTER_SIZE]), version
    raise FooterError("DUMP payload version or checksum are wrong")
