from collections import Counter

import pytest

from shardkv.engine.scheduler import (
    ALONE_AFTER,
    LONGEST_TURN,
    MOST_CREDIT,
    MOST_DEBT,
    Scheduler,
    Usage,
)

PIPELINE = 0.0003
GET = 0.00001


class Client:
    """It sends its next request `pause` seconds after each reply, or with None sends no more."""

    def __init__(self, account, cost, pause, due):
        self.account, self.cost, self.pause, self.due = account, cost, pause, due
        self.waits = []


class Worker:
    """The event loop's use of the scheduler, on a mock clock."""

    def __init__(self, sync=0.0):
        self.scheduler = Scheduler()
        self.scheduler.sync_seconds = self.sync = sync
        self.now = 1000.0
        self.thinking = []
        self.turns = 0

    def connect(self, account, cost, count=1, pause=0.0):
        clients = [Client(account, cost, pause, self.now) for _ in range(count)]
        self.thinking += clients
        return clients[0]

    def turn(self):
        scheduler, served = self.scheduler, []
        for client in self.thinking:
            if client.due <= self.now:
                scheduler.add(client.account.queue, client)
        self.thinking = [client for client in self.thinking if client.due > self.now]
        scheduler.begin_turn(self.now)
        while (client := scheduler.next(self.now)) or scheduler.extend_turn(self.now, True):
            if client:
                self.now += client.cost
                client.account.charge(client.cost)
                served.append(client)
        self.now += self.sync if served else GET
        self.turns += 1
        for client in served:
            client.waits.append(self.now - client.due)
            if client.pause is not None:
                client.due = self.now + client.pause
                self.thinking.append(client)
        return served

    def run(self, seconds):
        until = self.now + seconds
        while self.now < until:
            self.turn()


def tenant(weight=1, db=0):
    usage = Usage(True)
    usage.queue.weight = float(weight)
    return usage.account(db)


def test_a_quiet_client_waits_for_about_one_turn_beside_a_flood():
    worker, host = Worker(), Usage(False)
    worker.connect(host.account(1), PIPELINE, 200)
    quiet = worker.connect(host.account(3), GET, pause=0.0137)
    worker.run(1)
    assert len(quiet.waits) > 50 and max(quiet.waits) < 2 * (LONGEST_TURN + PIPELINE)


@pytest.mark.parametrize("weight", [1, 3, 20])
@pytest.mark.parametrize(("connections", "others"), [(2, 200), (200, 2)])
@pytest.mark.parametrize("cost", [10 * GET, 10 * LONGEST_TURN])
def test_saturating_tenants_split_the_time_by_weight(weight, connections, others, cost):
    worker, first, second = Worker(), tenant(weight), tenant()
    worker.connect(first, cost, connections)
    worker.connect(second, PIPELINE, others)
    worker.run(1)
    assert first.seconds / second.seconds == pytest.approx(weight, rel=0.15)
    assert first.seconds + second.seconds >= 0.999


def test_one_connection_keeps_its_share_while_it_reads_its_replies():
    worker, lone, crowd = Worker(), tenant(), tenant()
    worker.connect(lone, PIPELINE, pause=0.0001)
    worker.connect(crowd, 10 * GET, 200)
    worker.run(0.5)
    assert lone.seconds / crowd.seconds == pytest.approx(1, rel=0.1)


def test_a_tenant_gains_nothing_from_more_dbs_but_the_host_has_a_share_for_each():
    worker, shop, host = Worker(), Usage(True), Usage(False)
    for db in range(3):
        worker.connect(shop.account(db), PIPELINE, 5)
        worker.connect(host.account(db), PIPELINE, 5)
    worker.run(0.5)
    assert host.seconds() / shop.seconds() == pytest.approx(3, rel=0.05)
    assert shop.account(2).seconds == pytest.approx(shop.seconds() / 3, rel=0.05)


def test_a_queues_clients_take_turns():
    worker = Worker()
    worker.connect(tenant(), GET, 700)
    served = Counter(client for _ in range(100) for client in worker.turn())
    assert len(served) == 700 and max(served.values()) - min(served.values()) <= 1


def test_an_idle_tenant_saves_up_little():
    worker, steady, late = Worker(), tenant(), tenant()
    worker.connect(late, GET, pause=None)
    worker.connect(steady, PIPELINE, 10)
    worker.run(0.5)
    before = steady.seconds
    worker.connect(late, PIPELINE, 10)
    worker.run(0.1)
    assert late.seconds - (steady.seconds - before) < MOST_CREDIT + LONGEST_TURN


def test_a_heavy_tenant_that_wakes_has_saved_up_no_more_than_another():
    worker, steady, late = Worker(), tenant(), tenant(1000)
    worker.connect(steady, PIPELINE, 10)
    worker.run(1)
    before = steady.seconds
    worker.connect(late, PIPELINE, 10)
    worker.run(2)
    assert steady.seconds - before > 0.001


@pytest.mark.parametrize(("idles", "wait"), [(False, MOST_DEBT), (True, 0)])
def test_a_debt_is_bounded_and_ends_when_the_worker_has_time_to_spare(idles, wait):
    worker, slow = Worker(), tenant()
    worker.connect(slow, 3600.0, pause=None)
    worker.turn()
    if idles:
        worker.turn()
    worker.connect(tenant(), PIPELINE, 10)
    again = worker.connect(slow, GET, pause=None)
    worker.run(wait + 0.1)
    assert again.waits == [pytest.approx(wait, abs=0.01)]


def test_a_lone_application_gets_one_sync_for_all_its_clients():
    worker = Worker(sync=0.002)
    worker.connect(tenant(), PIPELINE, 200)
    assert [len(worker.turn()) for _ in range(3)] == [200] * 3


def test_beside_a_neighbour_a_synced_turn_lasts_a_few_syncs():
    worker, busy = Worker(sync=0.002), tenant()
    worker.connect(busy, PIPELINE, 200)
    quiet = worker.connect(tenant(), GET, pause=0.02)
    worker.run(1)
    assert max(quiet.waits[1:]) < 10 * worker.sync and busy.seconds > 0.7
    quiet.pause = None
    worker.run(ALONE_AFTER + 0.1)
    assert len(worker.turn()) == 200


def test_a_queue_in_debt_runs_although_holds_leave_few_turns():
    worker, slow = Worker(), tenant()
    worker.connect(slow, 0.5, pause=None)
    worker.connect(tenant(), GET)
    worker.turn()
    again = worker.connect(slow, GET, pause=None)
    worker.scheduler.lengthen_next_turn()
    assert again in worker.turn()


def test_a_turn_that_is_ended_leaves_the_rest_first_in_the_next():
    scheduler, queue = Scheduler(), tenant().queue
    scheduler.sync_seconds = 0.002
    for name in "ab":
        scheduler.add(queue, name)
    scheduler.begin_turn(5.0)
    assert scheduler.next(5.0) == "a"
    scheduler.end_turn()
    assert scheduler.next(5.0) is None and not scheduler.extend_turn(5.0, True)
    scheduler.add(queue, "a")
    scheduler.begin_turn(5.0)
    assert [scheduler.next(5.0) for _ in range(3)] == ["b", "a", None]


def test_a_clock_that_is_set_back_refunds_nothing():
    account = tenant()
    account.charge(-3600.0)
    assert account.seconds == account.queue.used == 0
