import select
import socket

import pytest

from shardkv.config.settings import Settings
from shardkv.engine.client import Client
from shardkv.engine.procedures import IMPLEMENTATIONS
from shardkv.engine.shared_state import CHANNELS, SharedState
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Answer, Change, Invoke
from shardkv.ipc.scoreboard import PROXY_VERSION, SUPERVISOR_VERSION, Scoreboard
from shardkv.proxy.proxy import Proxy

TOPIC = "notes"


@pytest.mark.timeout(20)
def test_messages_keep_their_order_when_a_handler_waits_on_the_link(monkeypatch):
    ours, theirs = (Link(end.detach()) for end in socket.socketpair())
    shared = SharedState(Settings())
    proxy = Proxy(shared, [0] * 16, Scoreboard(1), ours)

    def send(*messages):
        for message in messages:
            theirs.send(message)
        theirs.flush()

    def ask(context):
        send(Change(2, TOPIC, b"k", "later"), Answer(1))
        context.supervisor.share(TOPIC, b"other", "anything")

    monkeypatch.setitem(IMPLEMENTATIONS, "ask", ask)
    send(Invoke(7, "ask", []), Change(1, TOPIC, b"k", "earlier"))
    proxy.turn(0.0)
    assert shared.topic(TOPIC)[b"k"] == "later"
    assert theirs.receive()[-1][:3] == (7, None, b"")


def test_a_task_that_catches_up_gets_a_turn_for_what_it_has_read(monkeypatch):
    monkeypatch.setitem(IMPLEMENTATIONS, "idle", lambda context: None)
    ours, theirs = (Link(end.detach()) for end in socket.socketpair())
    proxy = Proxy(SharedState(Settings()), [0] * 16, Scoreboard(1), ours)

    def turn_is_due():
        proxy.wake_if_behind()
        return bool(select.select([proxy.poller], [], [], 0)[0])

    assert not turn_is_due()
    theirs.send(Invoke(7, "idle", []))
    theirs.send(Change(1, TOPIC, b"k", "v"))
    theirs.flush()
    proxy.scoreboard.set(SUPERVISOR_VERSION, 1)
    proxy.catch_up()
    assert turn_is_due()
    proxy.turn(0.0)
    assert theirs.receive()[0].ticket == 7


def test_workers_get_only_the_net_change_of_a_turns_subscriptions():
    supervisor, _, ours, theirs = (
        Link(end.detach()) for _ in range(2) for end in socket.socketpair()
    )
    proxy = Proxy(SharedState(Settings()), [0] * 16, Scoreboard(1), supervisor)
    channels = proxy.context.namespaces.host.subscriptions.channels
    channels.add(1, b"old")
    proxy.peer_started(0, ours)
    for name in (b"brief", b"new"):
        channels.add(2, name)
    channels.remove(2, b"brief")
    channels.remove(1, b"old")
    proxy.flush_links()
    first, second = theirs.receive()
    assert first.changes[CHANNELS] == {b"old": 1}
    assert second == (proxy.scoreboard.get(PROXY_VERSION), {CHANNELS: {b"new": 1, b"old": None}})


def test_a_turn_that_only_does_what_the_last_one_left_is_not_idle():
    ours, _theirs = (Link(end.detach()) for end in socket.socketpair())
    proxy = Proxy(SharedState(Settings()), [0] * 16, Scoreboard(1), ours)
    assert not proxy.turn(0.0)
    proxy.connections.unsent.append(proxy.new_connection(Client()))
    assert proxy.turn(0.0)
    assert not proxy.turn(0.0)
