import itertools
import os
import random
import socket

import pytest

from shardkv.ipc.framing import Decoder, Encoder
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Answer, Attach, Closed, Invoke

SHORT = [Closed(7), Answer(1, {b"k": [1, None, "\udcff"]}, events=[]), Invoke(2, "", [])]


def encoded(messages):
    return b"".join(piece for message in messages for piece in Encoder().encode(message))


def decoded(data, cuts):
    decoder, messages = Decoder(), []
    for start, end in itertools.pairwise([0, *cuts, len(data)]):
        decoder.feed(data[start:end], messages)
    return messages


def random_message(rng):
    size = rng.choice([0, 5, 300, 65_500, 65_536, 70_000, 1_200_000]) + rng.randrange(40)
    value = rng.randbytes(size) if rng.random() < 0.7 else [[n, b"x"] for n in range(size // 40)]
    return Answer(rng.randrange(1 << 40), value, events=[])


@pytest.fixture
def links():
    pair = [Link(end.detach()) for end in socket.socketpair()]
    yield pair
    for link in pair:
        link.close()


def test_every_split_in_two_or_three_gives_the_same_messages():
    data = encoded(SHORT)
    for cuts in itertools.combinations_with_replacement(range(len(data) + 1), 2):
        messages = decoded(data, cuts)
        assert messages == SHORT
        assert list(map(type, messages)) == list(map(type, SHORT))
    assert decoded(data, range(len(data))) == SHORT


def test_every_split_that_follows_megabytes_of_traffic():
    decoder, data, large = Decoder(), encoded(SHORT), encoded([Answer(0, bytes(2 << 20))])
    for cut in range(len(data)):
        messages = []
        decoder.feed(large + data[:cut], messages)
        decoder.feed(data[cut:], messages)
        assert messages[1:] == SHORT


@pytest.mark.parametrize("seed", range(5))
def test_random_splits_of_large_and_small_messages(seed):
    rng = random.Random(seed)
    messages = [random_message(rng) for _ in range(30)]
    data = encoded(messages)
    assert decoded(data, sorted(rng.choices(range(len(data)), k=2000))) == messages


@pytest.mark.parametrize("seed", range(3))
def test_descriptors_arrive_with_their_messages(links, seed):
    rng = random.Random(seed)
    sender, receiver = links
    sent, received = [], []

    def exchange():
        sender.flush()
        for message in receiver.receive():
            if isinstance(message, Attach):
                with open(receiver.take_descriptor(), "rb") as pipe:
                    assert int(pipe.read()) == message.peer
            received.append(message)

    for number in range(150):
        if rng.random() < 0.5:
            reading, writing = os.pipe()
            os.write(writing, b"%d" % number)
            os.close(writing)
            sent.append(Attach(bytes(rng.choice([0, 100_000])), number))
            sender.send(sent[-1], reading)
        else:
            sent.append(random_message(rng))
            sender.send(sent[-1])
        if rng.random() < 0.3:
            exchange()
    while sender.has_unsent():
        exchange()
    assert received == sent


def test_a_message_that_cannot_be_encoded_leaves_the_link_sound(links):
    sender, receiver = links
    with pytest.raises(OverflowError):
        sender.send(Answer(1, [b"before", 1 << 70]))
    sender.send(Closed(2))
    sender.flush()
    assert receiver.receive() == [Closed(2)]


def test_a_link_that_cannot_be_read_closes_at_both_ends(links):
    sender, receiver = links
    os.write(sender.fd, encoded([Closed(1)]) + (1).to_bytes(8, "little") + b"\xc1")
    assert receiver.receive() == [Closed(1)]
    assert sender.receive() == []
    assert receiver.closed and sender.closed
