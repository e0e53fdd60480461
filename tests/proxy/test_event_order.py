from collections import defaultdict

import pytest

from shardkv.engine.scheduler import Usage
from shardkv.ipc.scoreboard import tenant_bit
from shardkv.proxy.event_order import EventOrder

SHOP, BLOG = 1, 2


class Proxy:
    """Each delivery takes `cost` nanoseconds of a mock clock."""

    def __init__(self, cost):
        self.now, self.cost = 10**6, cost
        self.unsent = []
        self.delivered = defaultdict(list)
        self.usage = defaultdict(lambda: Usage(True))
        self.order = EventOrder(self._collect, self._run, self.usage.__getitem__, lambda: self.now)

    def add(self, tenant, stamps, db=0):
        for stamp in stamps:
            self.order.add_stamped(stamp, "event", [tenant, stamp], db)

    def turn(self):
        self.order.begin_turn(False)
        self.order.advance_all()

    def _collect(self):
        self.add(SHOP, self.unsent)
        self.unsent = []

    def _run(self, procedure, args):
        self.delivered[args[0]].append(args[1])
        self.now += self.cost


def test_a_long_round_takes_many_turns_and_keeps_the_order_of_stamps():
    proxy = Proxy(cost=10**9)
    proxy.unsent = [3, 1]
    proxy.add(SHOP, [2])
    for count in (1, 2):
        proxy.turn()
        assert not proxy.order.advance(SHOP)
        assert (proxy.delivered[SHOP], proxy.order.behind) == ([1, 2][:count], tenant_bit(SHOP))
    proxy.add(SHOP, [4])
    proxy.order.deliver(SHOP)
    proxy.turn()
    assert (proxy.delivered[SHOP], proxy.order.behind, proxy.order.waiting) == ([1, 2, 3, 4], 0, 0)


def test_a_tenants_events_do_not_wait_behind_a_neighbours():
    proxy = Proxy(cost=10**5)
    proxy.add(SHOP, range(1000))
    proxy.turn()
    proxy.add(BLOG, [1001])
    assert proxy.order.advance(BLOG) and proxy.delivered[BLOG] == [1001]
    proxy.turn()
    assert proxy.order.behind == tenant_bit(SHOP) and len(proxy.delivered[SHOP]) < 30


def test_tenants_that_are_behind_share_the_time_by_weight_and_pay_for_it():
    proxy = Proxy(cost=10**4)
    proxy.usage[SHOP].queue.weight = 3.0
    proxy.add(SHOP, range(9000), db=7)
    proxy.add(BLOG, range(9000))
    for _ in range(100):
        proxy.turn()
    shops, blogs = (len(proxy.delivered[tenant]) for tenant in (SHOP, BLOG))
    assert shops / blogs == pytest.approx(3, rel=0.1)
    assert proxy.usage[SHOP].account(7).seconds == pytest.approx(shops * proxy.cost / 1e9)
