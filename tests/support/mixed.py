"""Keys of every type and of many sizes, with contents that do not compress."""

import random


def mixed_keys(rounds, seed=0):
    """Commands that make about 4 KB a round: five strings and a collection, which may be large."""
    rng = random.Random(seed)
    for number in range(rounds):
        for part in range(5):
            yield (b"SET", b"string:%d:%d" % (number, part), rng.randbytes(_size(rng, 8, 2000)))
        count = _size(rng, 130, 1000) if rng.random() < 0.04 else _size(rng, 2, 40)
        yield from _collection(rng, number, count)


def _size(rng, least, most):
    return int(least * (most / least) ** rng.random())


def _collection(rng, number, count):
    key = b"collection:%d" % number
    items = [rng.randbytes(_size(rng, 8, 60)) for _ in range(count)]
    match number % 5:
        case 0:
            yield (b"HSET", key, *(word for item in items for word in (item[:8], item)))
        case 1:
            yield (b"RPUSH", key, *items)
        case 2:
            yield (b"SADD", key, *items)
        case 3:
            yield (b"ZADD", key, *(word for item in items for word in (item[0], item)))
        case 4:
            for sequence, item in enumerate(items, 1):
                yield (b"XADD", key, b"1-%d" % sequence, b"field", item)
