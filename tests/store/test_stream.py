import random
import tracemalloc

import pytest

from shardkv.store.limits import DEFAULT_LIMITS
from shardkv.store.types.stream.entries import EntryCursor
from shardkv.store.types.stream.id import U64_MAX, as_id, format_id, max_id, zero_id
from shardkv.store.types.stream.stream import Stream


def entries_of(stream, *bounds):
    cursor = EntryCursor(stream.entries, *bounds) if bounds else stream.entries.walk()
    found = []
    while cursor.next():
        found.append((cursor.id, cursor.items()))
    return found


def pending_of(group, consumer=None):
    found = []
    pending = group.first_pending(zero_id(), consumer)
    while pending is not None:
        found.append((pending.id, (pending.consumer.name, pending.time, pending.deliveries)))
        pending = group.pending_after(pending.id, consumer)
    return found


def filled(count, limits=DEFAULT_LIMITS):
    stream = Stream(limits)
    group = stream.add_group(b"g", zero_id(), 0)
    consumer = group.consumer_or_new(b"c", 0)
    for number in range(count):
        stream.add((1_800_000_000_000 + number, 0), [b"field", b"%032d" % number])
        group.assign(stream.last_id, consumer, 5, 1)
    return stream


@pytest.mark.parametrize("entry_id", [zero_id(), (1, 2), (2**63 - 1, 2**63), (10**19, 0), max_id()])
def test_an_id_reads_back(entry_id):
    assert format_id(entry_id) == b"%d-%d" % entry_id
    assert as_id(format_id(entry_id), 0) == (True, entry_id)


@pytest.mark.parametrize("text", [b"", b"-", b"1-", b"1--1", b"1x", b"%d" % 2**64, b"9" * 5000])
def test_what_is_no_id(text):
    assert not as_id(text, 0)[0]


@pytest.mark.parametrize("seed", range(3))
def test_entries_match_a_list(local, seed):
    local.configure(stream_node_max_entries=7)
    rng = random.Random(seed)
    stream, model = Stream(local.keyspace.limits), []
    empty = stream.footprint()
    for _ in range(1500):
        low, high = sorted(rng.choice(model or [(zero_id(),)])[0] for _ in range(2))
        chance = rng.random()
        if chance < 0.75:
            ms, sequence = stream.last_id
            later = ms + rng.choice([1, 300, 2**50]), rng.choice([0, U64_MAX - 9999])
            entry_id = rng.choice([(ms, sequence + 1), later])
            items = rng.choice([[b"a", b"1"], [b"a", b"", b"b", b"2"], [b"", b"x" * 3000]])
            stream.add(entry_id, items)
            model.append((entry_id, items))
        elif chance < 0.96:
            assert stream.delete(low) == bool(model)
            assert not stream.entries.contains(low)
            model = [entry for entry in model if entry[0] != low]
        else:
            most = rng.randint(0, min(len(model), 12))
            stream.entries.drop_entries(most, low)
            model = [entry for entry in model[:most] if entry[0] > low] + model[most:]
        inside = [entry for entry in model if low <= entry[0] <= high]
        assert entries_of(stream, low, high) == inside
        assert entries_of(stream, low, high, True) == inside[::-1]
        assert stream.size() == len(model)
        assert stream.entries.top_id() == (model[-1][0] if model else zero_id())
    stream.entries.drop_entries(stream.size(), max_id())
    assert stream.footprint() == empty


@pytest.mark.parametrize("seed", range(3))
def test_pending_entries_match_a_dict(seed):
    rng = random.Random(seed)
    stream, model = Stream(DEFAULT_LIMITS), {}
    empty = stream.footprint()
    group = stream.add_group(b"g", zero_id(), 0)
    for step in range(6000):
        entry_id = rng.choice([0, U64_MAX]), rng.choice([U64_MAX, *[rng.randrange(400)] * 9])
        consumer = group.consumer_or_new(rng.choice([b"a", b"b"]), 0)
        if step % 2500 == 2499:
            group.remove_consumer(consumer)
            model = {key: state for key, state in model.items() if state[0] != consumer.name}
        elif rng.random() < (0.9 if step // 1500 % 2 == 0 else 0.05):
            group.assign(entry_id, consumer, step, step % 5)
            model[entry_id] = consumer.name, step, step % 5
        else:
            assert group.acknowledge(entry_id) == (model.pop(entry_id, None) is not None)
        if step % 200 == 0:
            expected = sorted(model.items())
            assert pending_of(group) == expected
            own = [item for item in expected if item[1][0] == consumer.name]
            assert pending_of(group, consumer) == own
    stream.remove_group(b"g")
    assert stream.footprint() == empty


def test_numbers_that_compiled_code_uses_to_signal_errors():
    stream = Stream(DEFAULT_LIMITS)
    stream.add((239, 239), [b"a", b"b"])
    group = stream.add_group(b"g", (239, 239), -113)
    group.assign((239, 239), group.consumer_or_new(b"c", -113), -113, -113)
    twin = stream.clone()
    assert entries_of(twin) == [((239, 239), [b"a", b"b"])]
    assert pending_of(twin.groups[b"g"]) == [((239, 239), (b"c", -113, -113))]
    assert twin.last_id == twin.entries.top_id() == twin.groups[b"g"].last_id == (239, 239)


def test_a_clone_is_independent():
    stream = filled(300)
    group = stream.groups[b"g"]
    entries, pending = entries_of(stream), pending_of(group)
    twin = stream.clone()
    assert twin.footprint() == stream.footprint()
    stream.add(max_id(), [b"a", b"b"])
    stream.delete(entries[5][0])
    group.remove_consumer(group.consumers[b"c"])
    assert entries_of(twin) == entries
    group = twin.groups[b"g"]
    assert pending_of(group) == pending_of(group, group.consumers[b"c"]) == pending


def test_the_footprint_is_near_real_memory():
    tracemalloc.start()
    try:
        stream = filled(5000)
        real = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert stream.footprint() == pytest.approx(real, rel=0.25)


def test_acknowledging_most_entries_frees_their_chunks():
    stream = filled(5000)
    group = stream.groups[b"g"]
    for number, (entry_id, _) in enumerate(pending_of(group)):
        if number % 50:
            group.acknowledge(entry_id)
    with_stragglers = stream.footprint()
    stream.remove_group(b"g")
    assert with_stragglers - stream.footprint() < 10_000


def test_a_large_stream_is_freed_in_slices(local):
    local.configure(stream_node_max_entries=1)
    stream = filled(2000, local.keyspace.limits)
    slices = 1
    while not stream.free_part():
        slices += 1
    assert slices > 3
    assert stream.footprint() == Stream(local.keyspace.limits).footprint()
