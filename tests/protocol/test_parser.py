import random

import pytest

from shardkv.protocol.errors import ProtocolError
from shardkv.protocol.parser import RequestParser
from support.resp import encode

SIZES = [0, 1, 5, 12, 300] * 20 + [70_000]


def drain(parser):
    requests = []
    while parser.next():
        requests.append([parser.name, *parser.args])
    return requests


def random_stream(rng):
    requests, stream = [], b""
    for _ in range(30):
        if rng.random() < 0.2:
            requests.append([b"SET", b"a b", b"1"])
            stream += rng.choice([b'SET "a b" 1\r\n', b"\r\n*0\r\n*-1\r\nSET  'a b' 1\n"])
        else:
            sizes = [rng.choice(SIZES) for _ in range(rng.randrange(1, 13))]
            requests.append([rng.randbytes(size) for size in sizes])
            stream += encode(*requests[-1])
    return requests, stream


@pytest.mark.parametrize("reuses_args", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_any_split_of_the_bytes_gives_the_same_requests(seed, reuses_args):
    rng = random.Random(seed)
    requests, stream = random_stream(rng)
    parser, parsed, at = RequestParser(), [], 0
    while at < len(stream):
        size = rng.choice([1, 1, 2, 7, 100, 2000, 2000, 20_000])
        parser.reuses_args = reuses_args
        parser.feed(stream[at : at + size])
        at += size
        if rng.random() < 0.7:
            parsed += drain(parser)
        if rng.random() < 0.2:
            successor = RequestParser()
            successor.feed(parser.take_unread())
            parser = successor
    assert parsed + drain(parser) == requests
    assert parser.is_idle()


@pytest.mark.parametrize("seed", range(30))
def test_input_can_be_handed_out_in_part_and_taken_back(seed):
    rng = random.Random(seed)
    requests, stream = random_stream(rng)
    parser, parsed = RequestParser(), []
    parser.feed(stream)
    while parser.next():
        parsed.append([parser.name, *parser.args])
        other = RequestParser()
        other.feed(parser.take_unread(rng.randrange(1, 900)))
        parsed += drain(other)
        parser.prepend(other.take_unread())
    assert parsed == requests


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"*x\r\n", "invalid multibulk length"),
        (b"*3000000000\r\n", "invalid multibulk length"),
        (b"*1\r\n$-1\r\n", "invalid bulk length"),
        (b"*1\r\n$01\r\n", "invalid bulk length"),
        (b"*1\r\n$536870913\r\n", "invalid bulk length"),
        (b"*1\r\nfoo\r\n", "expected '$', got 'f'"),
        (b'set "a\r\n', "unbalanced quotes in request"),
        pytest.param(b"a" * 70_000, "too big inline request", id="inline"),
        pytest.param(b"*" + b"1" * 70_000, "too big mbulk count string", id="count"),
        pytest.param(b"*1\r\n$" + b"1" * 70_000, "too big bulk count string", id="length"),
    ],
)
def test_malformed_input_is_named(data, cause):
    parser = RequestParser()
    parser.feed(data)
    with pytest.raises(ProtocolError) as caught:
        parser.next()
    assert caught.value.text == b"ERR Protocol error: " + cause.encode()


@pytest.mark.parametrize("data", [b"*11\r\n", b"*1\r\n$16385\r\n"])
def test_limits_are_tighter_before_auth(data):
    parser = RequestParser()
    parser.trusted = False
    parser.feed(data)
    with pytest.raises(ProtocolError, match="unauthenticated"):
        parser.next()
