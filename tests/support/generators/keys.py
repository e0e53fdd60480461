"""Keys of any type, and their deadlines."""

UNORDERED = {"KEYS", "SCAN"}
FAR_AHEAD = 4_000_000_000  # seconds since the epoch


def command(rng):
    key, other = (f"k{rng.randrange(6)}" for _ in range(2))
    conditions = rng.sample(["NX", "xx", "GT", "LT", "AB"], rng.choice([0, 0, 1, 1, 1, 2]))
    odd_time = rng.choice([0, -5, "x", "1.5", -(2**63), 2**63])
    pattern = rng.choice(["*", "k[0-2]", "k?", "*5", "k[^1]", "x*"])
    kind = rng.choice(["string", "STRING", "list", "set", "hash", "zset", "stream"])
    return rng.choice(
        [
            *[["SET", key, rng.randrange(100)]] * 6,
            [rng.choice(["DEL", "UNLINK", "EXISTS", "TOUCH"]), key, other],
            [rng.choice(["RENAME", "RENAMENX"]), key, other],
            [rng.choice(["TYPE", "PERSIST", "EXPIRETIME", "PEXPIRETIME"]), key],
            ["PEXPIRETIME", key],
            ["DBSIZE"],
            ["KEYS", pattern],
            ["SCAN", 0, "COUNT", 1000, *rng.choice([[], ["MATCH", pattern], ["TYPE", kind]])],
            ["SCAN", *rng.choice([["x"], [-1], [2**64], [0, "COUNT", 0], [0, "MATCH"]])],
            ["EXPIREAT", key, FAR_AHEAD + rng.randrange(4), *conditions],
            ["PEXPIREAT", key, FAR_AHEAD * 1000 + rng.randrange(12) * 250, *conditions],
            [rng.choice(["EXPIRE", "PEXPIRE", "EXPIREAT", "PEXPIREAT"]), key, odd_time],
            [rng.choice(["EXPIRE", "PEXPIRE", "EXPIREAT"]), key, 2**63 - 1],
        ]
    )
