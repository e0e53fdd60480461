from shardkv.proxy.event_order import EventOrder


def test_a_long_round_takes_many_turns_and_keeps_the_order_of_stamps():
    clock = [10]
    delivered = []
    unsent = [3, 1]

    def collect():
        while unsent:
            delivery.add_stamped(unsent[-1], "event", [unsent.pop()])

    def run(procedure, args):
        delivered.append(args[0])
        clock[0] += 10**9

    delivery = EventOrder(collect, run, lambda: clock[0])
    delivery.add_stamped(2, "event", [2])
    for count in (1, 2):
        delivery.begin_turn()
        assert not delivery.advance() and not delivery.advance()
        assert (delivered, delivery.is_behind) == ([1, 2][:count], True)
    delivery.add_stamped(4, "event", [4])
    delivery.deliver()
    assert (delivered, delivery.is_behind, delivery.waiting) == ([1, 2, 3, 4], False, 0)
