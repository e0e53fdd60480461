"""Whole strings, parts of them, counters and LCS."""

from xxhash import xxh3_64_hexdigest

from support.generators.keys import FAR_AHEAD

EDGES = [2**63 - 1, -(2**63), 2**63, "", " 1", "01", "+1", "1.5", "x"]


def command(rng):
    key, other = (f"k{rng.randrange(6)}" for _ in range(2))
    return rng.choice([_whole, _part, _counter, _conditional, _bounded])(rng, key, other)


def _value(rng):
    if rng.random() < 0.4:
        return _integer(rng)
    return "".join(rng.choices("abc", k=rng.choice([0, 1, 7, 20, 159, 161, 300])))


def _integer(rng):
    return rng.choice(EDGES) if rng.random() < 0.1 else rng.randint(-400, 400)


def _decimal(rng):
    return rng.choice(
        [
            f"{rng.uniform(-1000, 1000):.{rng.randrange(25)}f}",
            f"{rng.random():.3f}e{rng.randint(-25, 25)}",
            rng.choice(["inf", "nan", "0x1.8p3", "1e5000", "-0", ".5", "5.", "1e", "1 "]),
        ]
    )


def _lifetime(rng):
    return rng.choice(
        [
            [],
            ["EXAT", FAR_AHEAD + rng.randrange(9)],
            ["pxat", FAR_AHEAD * 1000 + rng.randrange(9)],
        ]
    )


def _whole(rng, key, other):
    value = _value(rng)
    options = rng.sample(["NX", "xx", "GET", "KEEPTTL", "PERSIST"], rng.choice([0, 1, 1, 2]))
    bad_time = rng.choice([0, -1, "x", 2**63])
    return rng.choice(
        [
            ["SET", key, value],
            ["SET", key, value, *options, *_lifetime(rng)],
            ["SET", key, value, rng.choice(["EX", "PX", "EXAT", "PXAT"]), bad_time],
            [rng.choice(["SETEX", "PSETEX"]), key, bad_time, value],
            [rng.choice(["SETNX", "GETSET"]), key, value],
            [rng.choice(["GET", "GETDEL", "PEXPIRETIME"]), key],
            ["GETEX", key, *options[:1], *_lifetime(rng)],
            ["GETEX", key, *rng.choice([["PERSIST"], ["EX"], ["PXAT", 1]])],
            ["MGET", key, other],
            [rng.choice(["MSET", "MSETNX"]), key, value, other, 1][: rng.choice([4, 5, 5])],
        ]
    )


def _part(rng, key, other):
    options = rng.sample(["LEN", "idx", "WITHMATCHLEN"], rng.randrange(3))
    return rng.choice(
        [
            ["STRLEN", key],
            ["APPEND", key, _value(rng)],
            ["SETRANGE", key, rng.choice([rng.randint(-1, 200)] * 9 + [2**40]), _value(rng)],
            [rng.choice(["GETRANGE", "SUBSTR"]), key, _integer(rng), _integer(rng)],
            ["LCS", key, other, *options, *rng.choice([[], ["MINMATCHLEN", rng.randint(-1, 4)]])],
        ]
    )


def _counter(rng, key, other):
    return rng.choice(
        [
            ["SET", key, _integer(rng)],
            [rng.choice(["INCR", "DECR"]), key],
            [rng.choice(["INCRBY", "DECRBY"]), key, _integer(rng)],
            ["INCRBYFLOAT", key, _decimal(rng)],
        ]
    )


def _conditional(rng, key, other):
    value, old = (rng.choice([b"a", b"b", b"", b"7"]) for _ in range(2))
    digest = rng.choice([str.lower, str.upper])(xxh3_64_hexdigest(old))
    comparison = rng.choice([["IFEQ", old], ["ifne", old], ["IFDEQ", digest], ["IFDNE", digest]])
    odd = rng.choice([["IFDEQ", "abc"], ["IFDNE", ""], ["IFEQ"], ["NX", "IFEQ", old], ["x", "y"]])
    options = rng.sample(["NX", "xx", "GET", "KEEPTTL"], rng.choice([0, 1, 1, 2]))
    pairs = [rng.choice([2] * 6 + [0, 1, 3, "x"]), key, value, other, old]
    return rng.choice(
        [
            ["SET", key, value],
            ["SET", key, value, *comparison, *rng.choice([[], ["GET"], ["KEEPTTL"]])],
            ["SET", key, value, *_lifetime(rng), *comparison],
            [*rng.choice([["SET", key, value], ["DELEX", key]]), *odd],
            ["DELEX", key, *rng.choice([[], comparison, comparison])],
            ["DIGEST", key],
            ["MSETEX", *pairs, *options, *_lifetime(rng)],
        ]
    )


def _bounded(rng, key, other):
    by, number = rng.choice([("BYINT", _integer), ("byint", _integer), ("BYFLOAT", _decimal)])
    choices = [
        [by, number(rng)],
        ["LBOUND", number(rng)],
        ["ubound", number(rng)],
        ["SATURATE"],
        rng.choice([_lifetime(rng), _lifetime(rng), ["PERSIST"], ["PXAT", rng.randrange(2)]]),
        rng.choice([[], [], ["ENX"], ["ENX"], ["SATURATE"], ["BYINT", 1]]),
    ]
    options = [word for option in rng.sample(choices, rng.randrange(7)) for word in option]
    return rng.choice([["SET", key, _integer(rng)], *[["INCREX", key, *options]] * 4])
