import itertools
import re

import pytest

from shardkv.protocol.compare import equal_at
from shardkv.protocol.headers import short_header
from shardkv.protocol.parser import RequestParser
from shardkv.protocol.reply import BULK
from support.resp import encode

NUMBERS = [b"", b"0", b"00", b"07", b"9", b"10", b"-1", b"1x", b"1\xff", b"999999", b"1000000"]


@pytest.mark.parametrize("number", NUMBERS)
@pytest.mark.parametrize("marker", [b"$", b"*"])
def test_a_header_is_read_only_if_it_is_whole_and_plain(marker, number):
    whole = b"\xff" * 8 + marker + number + b"\r\n12345678"
    for size in range(8, len(whole) + 1):
        plain = re.match(rb"\$(0|[1-9]\d{0,5})\r\n", whole[8:size])
        found, end = short_header(whole[:size], 8, BULK)
        assert (found, end) == (int(plain[1]), 8 + plain.end()) if plain else found == -1


def test_a_difference_in_any_byte_is_seen():
    for size in range(20):
        item = bytes(range(size))
        assert equal_at(b"xy" + item, 2, item)
        for at in range(size):
            assert not equal_at(b"xy" + item[:at] + b"!" + item[at + 1 :], 2, item)


def test_names_that_are_much_alike_stay_apart():
    names = [b"GE%cT%c" % pair for pair in itertools.product(range(256), b"AB")] * 2
    parser = RequestParser()
    parser.feed(b"".join(map(encode, names)))
    assert [parser.name for _ in iter(parser.next, False)] == names
