"""What comes before the keys in an RDB file: auxiliary fields and function libraries."""

from collections.abc import Iterator
from typing import Final

from shardkv.formats.rdb import codes as rdb
from shardkv.formats.rdb.encoding import read_length, read_string
from shardkv.formats.rdb.foreign_values import skip_module_data
from shardkv.formats.rdb.reader import read_version
from shardkv.formats.source import Source, source_of

_FIRST_SPECIAL_ENCODING: Final = 0xC0
_COMPRESSED: Final = 0xC3
_LONGEST_STRING_HEADER: Final = 19


def read_preamble(source: Source, longest: int) -> Iterator[tuple[bytes | None, bytes]]:
    """Yield each field's name and value, and for each library None and its code.

    A string of over `longest` bytes is a FormatError. The checksum is not verified.
    """
    read_version(source)
    while True:
        opcode = source.byte()
        if opcode == rdb.OP_AUXILIARY:
            name = _read_short_string(source, longest)
            yield name, _read_short_string(source, longest)
        elif opcode == rdb.OP_FUNCTION:
            yield None, _read_short_string(source, longest)
        elif opcode == rdb.OP_MODULE_DATA:
            for _ in skip_module_data(source):
                pass
        else:
            return


def _read_short_string(source: Source, longest: int) -> bytes:
    """The length is checked first, since a compressed string may expand to gigabytes."""
    start = source.peek(_LONGEST_STRING_HEADER)
    length = 0
    if len(start) and start[0] == _COMPRESSED:
        lengths = source_of(start[1:])
        length = max(int(read_length(lengths)), int(read_length(lengths)))
    elif len(start) and start[0] < _FIRST_SPECIAL_ENCODING:
        length = read_length(source_of(start))
    if length > longest:
        raise source.corrupt(f"a library or an auxiliary field has over {longest} bytes")
    return read_string(source)
