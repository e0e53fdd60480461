"""SORT and SORT_RO, on sources of every type.

Redis 7 scores an empty string as 0 and Redis 8 refuses it, so these keys are not the other
families', and a missing value is never stored.
"""

PATTERNS = ["s*", "s*->f", "s*->", "none"]


def command(rng):
    key, other = (f"s{rng.randrange(6)}" for _ in range(2))
    items = [rng.choice([*range(6)] * 5 + [-1.5, 10, "a"]) for _ in range(rng.randint(1, 5))]
    choices = [
        [rng.choice(["ASC", "desc"])],
        ["LIMIT", rng.randint(-1, 4), rng.randint(-1, 4)],
        ["GET", rng.choice(PATTERNS)],
        ["GET", "#"],
        rng.choice([["STORE", other]] * 5 + [["LIMIT", 1, "x"], ["NOPE"]]),
    ]
    options = [part for choice in rng.sample(choices, rng.randrange(4)) for part in choice]
    # ALPHA alone follows Redis's locale; with STORE it compares bytes, as shardkv always does.
    order = rng.choice(
        [
            [],
            ["BY", rng.choice(["s*", "s*->f"])],
            ["ALPHA", "STORE", other],
            ["BY", "nosort", "STORE", other],
        ]
    )
    if "STORE" in order + options:
        options = ["#" if part in PATTERNS else part for part in options]
    return rng.choice(
        [
            *[[rng.choice(["SORT", "SORT", "SORT_RO"]), key, *order, *options]] * 6,
            [rng.choice(["RPUSH", "SADD"]), key, *items],
            ["ZADD", key, rng.randrange(3), items[0], rng.randrange(3), items[-1]],
            rng.choice([["SET", key, items[0]], ["HSET", key, "f", items[0]]]),
            ["LRANGE", key, 0, -1],
            ["DEL", key],
        ]
    )
