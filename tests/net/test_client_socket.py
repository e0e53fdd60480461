import socket

import pytest

from shardkv.net.client_socket import READ_SIZE, ClientSocket
from shardkv.net.poller import Poller


@pytest.fixture
def ends():
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    wire = ClientSocket(ours, Poller(), lambda ready: None)
    with theirs:
        yield wire, theirs
    wire.close()


@pytest.mark.parametrize("size", [1, 447, 448, 449, 5000, READ_SIZE])
def test_one_read_takes_a_batch_however_small_the_last_was(ends, size):
    wire, peer = ends
    for data in (b"x", b"y" * size, b"z"):
        peer.sendall(data)
        assert wire.read(0) == data
        assert wire.read(0) is None


def test_the_end_is_seen_after_data_that_just_fills_a_read(ends):
    wire, peer = ends
    peer.sendall(b"x" * 448)
    peer.shutdown(socket.SHUT_WR)
    assert [wire.read(0), wire.read(0)] == [b"x" * 448, b""]
