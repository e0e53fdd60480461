import random

import pytest

from shardkv.protocol.words import quote, split_words


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"", []),
        (b" \t\r\n", []),
        (b"  set  a\tb \r\n", [b"set", b"a", b"b"]),
        (b"\"\" ''", [b"", b""]),
        (rb'"a b" "\x41\xfF\n\r\t\b\a\"\\"', [b"a b", b'A\xff\n\r\t\b\a"\\']),
        (rb'"\xZZ\q\x4"', [b"xZZqx4"]),
        (rb"'it\'s \n' a\n", [rb"it's \n", rb"a\n"]),
        (rb"'a\\' b'", [rb"a\' b"]),
        (b'key="a b" c', [b"key=a b", b"c"]),
        (b"a\x0bb \x0bc", [b"a\x0bb", b"c"]),
    ],
)
def test_splits(line, words):
    assert split_words(line) == words


@pytest.mark.parametrize("line", [b'"a', b"'a", b'"a"b', b"'a''b'", rb'"a\"', rb"'a\'", b"it's"])
def test_unbalanced_quotes(line):
    with pytest.raises(ValueError, match="unbalanced"):
        split_words(line)


def test_quotes_as_monitor_prints():
    assert quote(b"a \"\\\n\x00\x7f\xff'") == rb'''"a \"\\\n\x00\x7f\xff'"'''


def test_any_words_survive_quoting():
    rng = random.Random(1)
    for _ in range(500):
        words = [rng.randbytes(rng.randrange(20)) for _ in range(rng.randrange(4))]
        assert split_words(b" ".join(map(quote, words))) == words


@pytest.mark.timeout(20)
def test_long_unclosed_quote_fails_without_backtracking():
    with pytest.raises(ValueError, match="unbalanced"):
        split_words(b'"' + b"ab\\c" * 250_000)
