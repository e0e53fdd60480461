"""What the workers of a replica are sent."""

from types import SimpleNamespace

import pytest

from shardkv.ipc.messages import Applied, Apply, LaneOpen
from shardkv.replication.splitter import Task
from shardkv.store.journal import EXEC, MULTI
from shardkv_supervisor.replicator.lanes import Lanes
from shardkv_supervisor.replicator.pace import Pace


@pytest.fixture
def sent():
    return []


@pytest.fixture
def lanes(sent):
    def send(worker, message):
        if isinstance(message, Apply):
            sent.append(message)

    peers = SimpleNamespace(workers_of=lambda scope: {0, 1}, send=send)
    peers.placement, peers.pace = [0, 1], Pace()
    lanes = Lanes(b"", peers, lambda: None)
    for worker, lane in lanes.by_worker.items():
        lanes.handle(worker, LaneOpen(b"", lane.session, None))
    return lanes


def add_bytes(lanes, data, start=0):
    for offset, byte in enumerate(data, start):
        lanes.add(Task([0], offset, offset + 1, 0, bytes([byte])))


def test_a_worker_that_is_behind_gets_what_has_piled_up_as_one_task(lanes, sent):
    data = bytes(range(250)) * 4
    add_bytes(lanes, data)
    lanes.handle(0, Applied(b"", sent[0].session, len(sent)))
    assert len(sent) < 10
    assert b"".join(message.data for message in sent) == data


def test_a_task_that_a_replaced_worker_has_logged_is_not_sent_again(lanes, sent):
    add_bytes(lanes, b"a")
    lanes.reopen(0)
    add_bytes(lanes, b"b", start=1)
    lanes.handle(0, LaneOpen(b"", lanes.by_worker[0].session, (b"", 1, 0)))
    assert [message.data for message in sent] == [b"a", b"b"]


def test_waiting_work_across_workers_shares_a_hold_unless_it_would_overtake(lanes, sent):
    work = {"a": [0, 1], "b": [0, 1], "c": [0], "d": [0, 1], "e": [1], "f": [0, 1], "g": [1, 0]}
    for offset, (name, workers) in enumerate(work.items()):
        lanes.add(Task(workers, offset, offset + 1, 0, name.encode()))
    for worker in (0, 0, 1, 0, 1):
        lanes.handle(worker, Applied(b"", lanes.by_worker[worker].session, 1))
    expected = [(b"a", 1), (MULTI + b"bcd" + EXEC, 4), (b"e", 5), (b"f", 6), (b"g", 7)]
    assert [(message.data, message.end) for message in sent] == expected
    assert (lanes.first_offset(), lanes.size) == (None, 0)
