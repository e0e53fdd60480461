import random
import tracemalloc

import pytest
from librt.strings import BytesWriter

from shardkv.store.limits import DEFAULT_LIMITS
from shardkv.store.types.list.list import List
from support.resp import encode

SHAPES = {
    "tiny": [0, 1, 2],
    "short": [3, 8, 21, 70],
    "medium": [100, 254, 255, 767],
    "long": [768, 1500],
    "mixed": [0, 1, 8, 8, 8, 8, 40, 300, 767, 768],
}


def contents(items):
    out = []
    cursor = items.chunk(0, out)
    while cursor:
        cursor = items.chunk(cursor, out)
    return out


def filled(source):
    items = List(DEFAULT_LIMITS)
    for item in source:
        items.push(item, False)
    return items


def edit(rng, items, model, item, growing):
    left = rng.random() < 0.5
    end = 0 if left else -1
    roll = rng.random()
    if not model or roll < (0.6 if growing else 0.1):
        batch = [item[rng.randrange(2) :] for _ in range(rng.choice([1, 1, 1, 20]))]
        items.push_all(batch, 0, left)
        for pushed in batch:
            model.insert(0 if left else len(model), pushed)
    elif roll < 0.75:
        assert items.pop(left) == model.pop(end)
    elif roll < 0.82:
        position = rng.randint(0, len(model))
        items.insert(position, item)
        model.insert(position, item)
    elif roll < 0.9:
        position = rng.randrange(len(model))
        items.replace(position, item)
        model[position] = item
    elif roll < 0.95:
        number = min(len(model), rng.choice([0, 1, 5, 40]))
        items.drop(number, left)
        for _ in range(number):
            model.pop(end)
    else:
        most = rng.choice([1, 3, 30 if growing else 10**6])
        places = [at for at, other in enumerate(model) if other == item][:: 1 if left else -1]
        assert items.positions(item, left, most, len(model)) == places[:most]
        assert items.remove(item, left, most) == len(places[:most])
        for at in sorted(places[:most], reverse=True):
            del model[at]


@pytest.mark.parametrize("shape", SHAPES)
def test_behaves_as_a_python_list(shape):
    rng = random.Random(shape)
    items, model = List(DEFAULT_LIMITS), []
    for step in range(3000):
        item = bytes([rng.randrange(4)]) * rng.choice(SHAPES[shape])
        edit(rng, items, model, item, growing=step % 1000 < 400)
        assert items.size() == len(model)
        if (packed := items.inline()) is not None:
            items = List(DEFAULT_LIMITS, packed)
        if model and step % 20 == 0:
            assert contents(items) == model
            start = rng.randrange(len(model))
            stop = rng.randint(start, len(model))
            assert items.item(start) == model[start]
            out = BytesWriter()
            items.write_range(out, start, stop)
            assert out.getvalue() == encode(*model[start:stop]).partition(b"\r\n")[2]


@pytest.mark.parametrize("size", [3, 2000])
def test_a_clone_is_independent(size):
    source = [b"%d" % number for number in range(size)]
    items = filled(source)
    twin = items.clone()
    twin.replace(1, b"other")
    twin.drop(2, True)
    assert contents(items) == source
    assert contents(twin) == source[2:]


def test_a_long_item_is_never_copied():
    item = b"x" * 1000
    assert filled([b"a", item]).pop(False) is item


@pytest.mark.parametrize("length", [8, 100, 500, 1024])
def test_memory_is_near_the_data_and_the_footprint_tells_it(length):
    tracemalloc.start()
    items = filled(b"%0*d" % (length, number) for number in range(5000))
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert used < 5000 * (length * 1.06 + 2)
    assert items.footprint() == pytest.approx(used, rel=0.1)


def test_memory_comes_back_when_most_items_are_removed():
    items = filled(b"kept" if number % 100 == 0 else b"gone" for number in range(20000))
    assert items.remove(b"gone", True, 20000) == 19800
    assert items.footprint() < 2000


def test_a_large_list_is_freed_in_steps():
    items = filled([b"x" * 1000] * 2000)
    assert [items.free_part() for _ in range(4)] == [False, False, False, True]
