"""Sorted sets."""

CONFIG = {"zset-max-listpack-entries": 6}
UNORDERED = {"ZRANDMEMBER"}
MEMBERS = [*"abcdefghijkl", "", "ab", "1", "2", "10", "m" * 70]
# Alphabetical ranges are defined only where all scores are equal, so they get a key of their own.
LEX_KEY = "alphabet"


def command(rng):
    words = rng.choice([_update, _update, _update, _read, _range, _lex, _pop, _algebra])(rng)
    # A missing count or timeout would make these random, or wait.
    if rng.random() < 0.04 and words[0] != "ZRANDMEMBER" and not words[0].startswith("B"):
        return rng.choice([words[:-1], [*words, "extra"]])
    return words


def _key(rng):
    return f"k{rng.randrange(6)}"


def _score(rng):
    if rng.random() < 0.02:
        return rng.choice(["nan", "", "x", "1 "])
    return rng.choice([rng.randint(-3, 6)] * 6 + [rng.randint(-40, 40) / 8] * 3 + ["inf", "-inf"])


def _some(rng, words, counts=(0, 0, 1, 1, 2)):
    return rng.sample(words, min(len(words), rng.choice(counts)))


def _limit(rng):
    return rng.choice([[], [], ["LIMIT", rng.choice([0, 0, 1, 3, 99]), rng.randint(-2, 4)]])


def _update(rng):
    key, member = _key(rng), rng.choice(MEMBERS)
    pairs = [w for _ in range(rng.choice([1, 1, 3, 7])) for w in (_score(rng), rng.choice(MEMBERS))]
    return rng.choice(
        [
            ["ZADD", key, *pairs],
            ["ZADD", key, *_some(rng, ["NX", "xx", "GT", "lt", "CH", "INCR"], (1, 2, 3)), *pairs],
            ["ZADD", key, "INCR", *_some(rng, ["NX", "XX", "GT", "LT"]), _score(rng), member],
            ["ZINCRBY", key, _score(rng), member],
            ["ZREM", key, *_some(rng, MEMBERS, (1, 3))],
        ]
    )


def _read(rng):
    key, member = _key(rng), rng.choice(MEMBERS)
    return rng.choice(
        [
            ["ZCARD", key],
            ["ZSCORE", key, member],
            ["ZMSCORE", key, *_some(rng, MEMBERS, (1, 3))],
            [rng.choice(["ZRANK", "ZREVRANK"]), key, member, *_some(rng, ["withscore"])],
            ["ZRANDMEMBER", key, rng.choice([0, 1000, "x"]), *_some(rng, ["WITHSCORES"])],
        ]
    )


def _range(rng):
    key = _key(rng)
    ranks = [rng.choice([rng.randint(-8, 8)] * 9 + [2**63 - 1, -(2**63)]) for _ in range(2)]
    scores = [rng.choice(["", "", "("]) + str(_score(rng) or 0) for _ in range(2)]
    with_scores, reverse = _some(rng, ["WITHSCORES"]), _some(rng, ["rev"])
    return rng.choice(
        [
            ["ZRANGE", key, *ranks, *reverse, *with_scores],
            ["ZRANGE", key, *ranks, *_limit(rng)],
            ["ZREVRANGE", key, *ranks, *with_scores],
            ["ZRANGE", key, *scores, "BYSCORE", *reverse, *_limit(rng), *with_scores],
            ["ZRANGEBYSCORE", key, *scores, *with_scores, *_limit(rng)],
            ["ZREVRANGEBYSCORE", key, *scores, *with_scores, *_limit(rng)],
            [rng.choice(["ZCOUNT", "ZREMRANGEBYSCORE"]), key, *scores],
            ["ZREMRANGEBYRANK", key, *ranks],
            ["ZRANGESTORE", _key(rng), key, *ranks, *reverse],
            ["ZRANGESTORE", _key(rng), key, *scores, "BYSCORE", *reverse, *_limit(rng)],
        ]
    )


def _lex(rng):
    ends = [
        rng.choice([rng.choice("[(") + rng.choice(MEMBERS)] * 12 + [*"--++", "a", "+a"])
        for _ in range(2)
    ]
    reverse = _some(rng, ["REV"])
    return rng.choice(
        [
            *[["ZADD", LEX_KEY, 0, rng.choice(MEMBERS), 0, rng.choice(MEMBERS)]] * 3,
            [rng.choice(["ZRANGEBYLEX", "ZREVRANGEBYLEX"]), LEX_KEY, *ends, *_limit(rng)],
            ["ZRANGE", LEX_KEY, *ends, "BYLEX", *reverse, *_some(rng, ["WITHSCORES"], (0, 0, 1))],
            ["ZRANGESTORE", _key(rng), LEX_KEY, *ends, "BYLEX", *reverse, *_limit(rng)],
            [rng.choice(["ZLEXCOUNT", "ZREMRANGEBYLEX"]), LEX_KEY, *ends],
        ]
    )


def _pop(rng):
    keys = [_key(rng) for _ in range(rng.randint(1, 3))]
    count = rng.choice([0, 1, 2, 2, 3, 50, -1, "x"])
    multi = [len(keys), *keys, rng.choice(["MIN", "max"]), *rng.choice([[], ["COUNT", count]])]
    return rng.choice(
        [
            [rng.choice(["ZPOPMIN", "ZPOPMAX"]), keys[0], *_some(rng, [count])],
            ["ZMPOP", *multi],
            [rng.choice(["BZPOPMIN", "BZPOPMAX"]), *keys, rng.choice([-1, "x"])],
            ["BZMPOP", rng.choice([-1, "x"]), *multi],
        ]
    )


def _algebra(rng):
    keys = [_key(rng) for _ in range(rng.randint(1, 3))]
    inputs = [rng.choice([len(keys)] * 20 + [0, 9]), *keys]
    weights = ["WEIGHTS", *(rng.choice([1, 2, 0.5, 3, 0.25]) for _ in keys)]
    aggregate = ["AGGREGATE", rng.choice(["SUM", "min", "MAX", "count", "avg"])]
    options = [word for option in _some(rng, [weights, aggregate]) for word in option]
    name = rng.choice(["ZUNION", "ZINTER", "ZDIFF"])
    return rng.choice(
        [
            [name, *inputs, *options, *_some(rng, ["WITHSCORES"])],
            [name + "STORE", _key(rng), *inputs, *options],
            ["ZINTERCARD", *inputs, *rng.choice([[], ["LIMIT", rng.randint(-1, 3)]])],
        ]
    )
