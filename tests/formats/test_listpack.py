import pytest
from librt.strings import BytesWriter

from shardkv.formats.errors import FormatError
from shardkv.formats.rdb.encoding import write_string
from shardkv.formats.rdb.listpack import ListpackWriter, read_listpack
from shardkv.formats.source import source_of
from shardkv.store.types.packed import unpack


def parse_listpack(data):
    out = BytesWriter()
    write_string(out, data)
    return unpack(read_listpack(source_of(out.getvalue())))


def packed(items):
    writer = ListpackWriter()
    for item in items:
        writer.string(item)
    return writer.finish()


def test_integers_at_the_edge_of_every_width():
    edges = [
        b"%d" % (sign * 2**bits + step)
        for bits in (0, 7, 12, 15, 23, 31, 63)
        for sign in (1, -1)
        for step in (-1, 0, 1)
    ]
    assert parse_listpack(packed(edges)) == edges


@pytest.mark.parametrize("size", [0, 63, 64, 125, 126, 4095, 4096, 16377, 16378, 16379, 2097146])
def test_strings_at_the_edge_of_every_width(size):
    items = [b"x" * size, b"after"]
    assert parse_listpack(packed(items)) == items


def test_more_items_than_the_header_can_count():
    assert parse_listpack(packed([b"1"] * 70_000)) == [b"1"] * 70_000


def test_the_bytes_are_those_of_redis():
    assert packed([b"a", b"-2"]) == b"\x0d\0\0\0\x02\0\x81a\x02\xdf\xfe\x02\xff"


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\x0a\0\0\0\x02\0\x81a\x02\xff",  # the count is wrong
        b"\x0b\0\0\0\x01\0\x81a\x02\xff",  # the size is wrong
        b"\x0a\0\0\0\x01\0\x85a\x02\xff",  # the item overruns
        b"\x0a\0\0\0\x01\0\xf0a\x02\xff",
        b"\x0a\0\0\0\x01\0\xf7a\x02\xff",  # no such encoding
    ],
)
def test_a_malformed_one_is_told(data):
    with pytest.raises(FormatError, match="malformed listpack"):
        parse_listpack(data)
