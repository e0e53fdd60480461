"""Skips arrays and modules' data, which shardkv cannot hold, in a db that is not being loaded."""

from collections.abc import Iterator
from typing import Final

from mypy_extensions import i64

from shardkv.formats.rdb import codes as rdb
from shardkv.formats.rdb.encoding import read_count, read_length, read_string, read_unsigned
from shardkv.formats.source import Source

_ITEMS_PER_SLICE: Final = 256
_CLASS_NAME_SIZE: Final = 4

# The tags before the items of a module's data.
_MODULE_END: Final = 0
_MODULE_SIGNED: Final = 1
_MODULE_UNSIGNED: Final = 2
_MODULE_FLOAT: Final = 3
_MODULE_DOUBLE: Final = 4
_MODULE_STRING: Final = 5

# The tags before the elements of an array.
_ARRAY_STRING: Final = 0
_ARRAY_INTEGER: Final = 1
_ARRAY_DOUBLE: Final = 2
_ARRAY_SHORT_STRING: Final = 3


def skip_value(source: Source, rdb_type: i64, version: i64) -> Iterator[None] | None:
    """An iterator that skips the value in steps, or None if it is neither of those types."""
    if rdb_type == rdb.TYPE_MODULE:
        return skip_module_data(source)
    if rdb_type == rdb.TYPE_ARRAY and version != rdb.VALKEY_VERSION:
        return _skip_array(source)
    return None


def skip_module_data(source: Source) -> Iterator[None]:
    """Skip a module's value, or the auxiliary data that a module keeps outside any key."""
    read_unsigned(source)  # the module's name and version
    yield from _skip_module_items(source)


def skip_key_metadata(source: Source) -> Iterator[None]:
    for _class in range(read_count(source)):
        source.take(_CLASS_NAME_SIZE)
        yield from _skip_module_items(source)


def _skip_module_items(source: Source) -> Iterator[None]:
    items: i64 = 0
    while True:
        tag = read_length(source)
        if tag == _MODULE_END:
            return
        if tag in (_MODULE_SIGNED, _MODULE_UNSIGNED):
            read_unsigned(source)
        elif tag == _MODULE_FLOAT:
            source.take(4)
        elif tag == _MODULE_DOUBLE:
            source.take(8)
        elif tag == _MODULE_STRING:
            read_string(source)
        else:
            raise source.corrupt("unknown kind of item in a module's data")
        items += 1
        if items % _ITEMS_PER_SLICE == 0:
            yield


def _skip_array(source: Source) -> Iterator[None]:
    count = read_count(source)
    if read_length(source):
        read_unsigned(source)  # where the last insertion was
    for element in range(count):
        read_unsigned(source)  # its index
        tag = read_length(source)
        if tag in (_ARRAY_STRING, _ARRAY_SHORT_STRING):
            read_string(source)
        elif tag in (_ARRAY_INTEGER, _ARRAY_DOUBLE):
            source.take(8)
        else:
            raise source.corrupt("unknown kind of element in an array")
        if element % _ITEMS_PER_SLICE == 0:
            yield
