"""Writing a snapshot as commands, the base of a log without an RDB preamble."""

from collections.abc import Iterator
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from shardkv.formats.aof.batches import batch_header
from shardkv.formats.aof.stream_commands import stream_commands
from shardkv.formats.rdb.dump import set_arguments
from shardkv.formats.snapshot_writer import SnapshotWriter
from shardkv.formats.value_chunks import ValueChunks, string_data
from shardkv.protocol.numbers import format_double, format_int
from shardkv.protocol.reply import write_command
from shardkv.store.snapshot import Part
from shardkv.store.types.hash import Hash
from shardkv.store.types.stream.stream import Stream
from shardkv.store.types.unpack import as_collection
from shardkv.store.value import HASH, LIST, SET, STRING, ZSET, Entry, Value

_ITEMS_PER_COMMAND: Final = 64
_BYTES_PER_COMMAND: Final = 256 * 1024
_ADDING_COMMANDS: Final = {LIST: b"RPUSH", SET: b"SADD", ZSET: b"ZADD", HASH: b"HSET"}


@final
class CommandWriter(SnapshotWriter):
    """Each piece that is not empty is one batch of whole commands."""

    def _select(self, part: Part) -> None:
        write_command(self._out, b"SELECT", [format_int(part.db)])

    def _write_entry(self, entry: Entry) -> Iterator[None] | None:
        content = entry.content
        if (
            entry.kind == STRING
            and isinstance(content, bytes)
            and len(content) <= _BYTES_PER_COMMAND
        ):
            write_command(self._out, b"SET", set_arguments(entry.key, content, entry.deadline))
            return None
        return _write_in_parts(self._out, entry)

    def _prepare(self, piece: bytes, is_last: bool) -> bytes:
        return batch_header(piece) + piece if piece else piece


def _write_in_parts(out: BytesWriter, entry: Entry) -> Iterator[None]:
    key = entry.key
    if entry.kind == STRING:
        data = string_data(entry.content)
        for start in range(0, max(len(data), 1), _BYTES_PER_COMMAND):
            part = bytes(data[start : start + _BYTES_PER_COMMAND])
            write_command(out, b"APPEND" if start else b"SET", [key, part])
            yield
    elif isinstance(entry.content, Stream):
        for words in stream_commands(key, entry.content):
            write_command(out, words[0], words[1:])
            yield
    else:
        value = as_collection(entry.kind, entry.content)
        yield from _write_elements(out, key, value)
        if isinstance(value, Hash) and value.has_deadlines():
            yield from _write_field_deadlines(out, key, value)
    if entry.deadline:
        write_command(out, b"PEXPIREAT", [key, format_int(entry.deadline)])


def _write_elements(out: BytesWriter, key: bytes, value: Value) -> Iterator[None]:
    name = _ADDING_COMMANDS[value.kind]
    words_per_item = 2 if value.kind == HASH or value.kind == ZSET else 1
    args = [key]
    size: i64 = 0
    pieces = ValueChunks(value)
    while pieces.advance():
        for at in range(i64(len(pieces.items))):
            if value.kind == ZSET:
                args.append(format_double(pieces.scores[at]))
            args.append(pieces.items[at])
            size += len(pieces.items[at])
            words = len(args) - 1
            full = words >= _ITEMS_PER_COMMAND * words_per_item or size >= _BYTES_PER_COMMAND
            if full and words % words_per_item == 0:
                write_command(out, name, args)
                args = [key]
                size = 0
                yield
    if len(args) > 1:
        write_command(out, name, args)


def _write_field_deadlines(out: BytesWriter, key: bytes, fields: Hash) -> Iterator[None]:
    pieces = ValueChunks(fields)
    while pieces.advance():
        for field in pieces.items[::2]:
            deadline = fields.field_deadline(field)
            if deadline:
                args = [key, format_int(deadline), b"FIELDS", b"1", field]
                write_command(out, b"HPEXPIREAT", args)
        yield
