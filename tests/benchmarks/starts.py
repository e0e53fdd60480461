"""What a server holds when its start is timed, apart from uniform strings and streams."""

_PREFIXES = (b"user", b"session", b"cache:page")
_LISTS = 200
_PUSHED_AT_ONCE = 50


def _scattered(number):
    return number * 0x9E3779B97F4A7C15**2 % 2**128


def _word(number, longest):
    """Hexadecimal text of 4 to `longest` bytes."""
    return (b"%032x" % _scattered(number + 1) * 3)[: 4 + number * 7 % (longest - 3)]


def _element(number):
    return number % 99_991 if number % 3 == 0 else _word(number, 16)


def _places(number):
    """The numbers of a collection's 3 to 15 elements."""
    return range(number * 16, number * 16 + 3 + number * 5 % 13)


def varied_strings(count):
    """Keys of 10 to 40 bytes. Values are up to 90 bytes, or counters. Half have deadlines."""
    for number in range(count):
        key = b"%b:%d:%b" % (_PREFIXES[number % 3], number, _word(number, 20))
        value = _word(number, 90) if number % 8 else number
        yield (b"SET", key, value, *((b"EX", 100_000 + number % 86_400) if number % 2 else ()))


def long_lists(count):
    for first in range(0, count, _PUSHED_AT_ONCE):
        items = [b"job:%d:%b" % (n, _word(n, 40)) for n in range(first, first + _PUSHED_AT_ONCE)]
        yield (b"RPUSH", b"queue:%d" % (first // _PUSHED_AT_ONCE % _LISTS), *items)


def small_hashes(count):
    for number in range(count):
        pairs = [word for n in _places(number) for word in (b"field%d" % (n % 16), _element(n))]
        yield (b"HSET", b"key:%d" % number, *pairs)


def small_sets(count):
    """Every second one holds only integers."""
    for number in range(count):
        members = [n * 7 % 99_991 if number % 2 else _word(n, 16) for n in _places(number)]
        yield (b"SADD", b"key:%d" % number, *members)


def small_sorted_sets(count):
    for number in range(count):
        pairs = [word for n in _places(number) for word in (n * 7919 % 99_991, _word(n, 16))]
        yield (b"ZADD", b"key:%d" % number, *pairs)


def small_lists(count):
    for number in range(count):
        yield (b"RPUSH", b"key:%d" % number, *map(_element, _places(number)))
