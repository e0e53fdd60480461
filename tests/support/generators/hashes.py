UNORDERED = {"HGETALL", "HKEYS", "HVALS", "HRANDFIELD", "HSCAN"}
CONFIG = {"hash-max-listpack-entries": 12, "hash-max-listpack-value": 40}

FUTURE = 4_000_000_000  # seconds; both servers' clocks are short of it
_VALUES = ["", "x", "7", "-12", "1.5", "1e3", " 1", "007", 2**63 - 1, -(2**63)]


def field(rng):
    return rng.choice(["", "f" * 300, 5]) if rng.random() < 0.02 else f"f{rng.randrange(16)}"


def fields(rng):
    return [field(rng) for _ in range(rng.choice([1, 1, 2, 3, 10, 20]))]


def pairs(rng):
    return [word for name in fields(rng) for word in (name, _value(rng))]


def _value(rng):
    return "v" * rng.choice([40, 41, 300]) if rng.random() < 0.01 else rng.choice(_VALUES)


def _block(rng):
    names = fields(rng)
    return ["FIELDS", len(names), *names]


def _bad_block(rng):
    return [rng.choice(["fields", "FIELD"]), rng.choice([0, -1, "x", 1, 2]), field(rng)]


def _expire(rng):
    name, unit = rng.choice([("HEXPIREAT", 1), ("HPEXPIREAT", 1000)])
    time = rng.choice([0, 1, -1, "x", 2**46, *[FUTURE * unit + step for step in range(6)]])
    condition = rng.choice([[], [], ["NX"], ["xx"], ["GT"], ["LT"]])
    after = rng.choice([[]] * 9 + [["NX"], ["gt"], ["x"], ["FIELDS"]])
    return [name, time, *condition, *rng.choice([_block] * 9 + [_bad_block])(rng), *after]


def command(rng):
    name, *args = rng.choice(
        [
            ["HSET", *pairs(rng)],
            ["HSET", field(rng), _value(rng)],
            ["HMSET", *pairs(rng)],
            [rng.choice(["HSET", "HMSET"]), *fields(rng)],
            ["HSETNX", field(rng), _value(rng)],
            ["HDEL", *fields(rng)],
            ["HINCRBY", field(rng), _value(rng)],
            ["HINCRBYFLOAT", field(rng), rng.choice([*_VALUES, "inf", "nan", "0.1"])],
            [rng.choice(["HGET", "HEXISTS", "HSTRLEN"]), field(rng)],
            ["HMGET", *fields(rng)],
            [rng.choice(["HLEN", "HGETALL", "HKEYS", "HVALS", "DEL"])],
            ["HRANDFIELD", rng.choice([0, 1000, "x"]), *rng.choice([[], ["WITHVALUES"], ["x"]])],
            ["HSCAN", 0, "COUNT", 1000, *rng.choice([[], ["NOVALUES"], ["MATCH", "f1*"], ["x"]])],
            _expire(rng),
            _expire(rng),
            [rng.choice(["HEXPIRETIME", "HPEXPIRETIME", "HPERSIST"]), *_block(rng)],
            [rng.choice(["HEXPIRETIME", "HPERSIST"]), *_bad_block(rng)],
        ]
    )
    return [name, f"k{rng.randrange(6)}", *args]
