"""Random commands between dbs, and transactions over them."""

DBS = range(4)
FAR_AHEAD = 4_000_000_000_000


def command(rng):
    key, other = (f"k{rng.randrange(4)}" for _ in range(2))
    db, second = (rng.choice([*DBS] * 8 + [16, -1, "x"]) for _ in range(2))
    weighted = [
        (8, ["SELECT", db]),
        (5, ["MOVE", key, db]),
        (5, ["COPY", key, other, "DB", db, *rng.choice([[], ["REPLACE"]])]),
        (2, ["SWAPDB", db, second]),
        (0.7, ["FLUSHDB"]),
        (0.3, ["FLUSHALL"]),
        (4, ["MULTI"]),
        (8, ["EXEC"]),
        (0.5, ["DISCARD"]),
        (5, ["WATCH", key]),
        (0.5, ["UNWATCH"]),
        (0.2, ["RESET"]),
        (0.3, ["GET"]),
        (4, ["SET", key, rng.randrange(100)]),
        (2, ["APPEND", key, "x" * rng.choice([1, 3000])]),
        (3, ["RPUSH", key, *range(rng.choice([1, 300]))]),
        (2, ["HSET", key, other, "v" * rng.choice([1, 100])]),
        (2, ["ZADD", key, rng.randrange(9), other]),
        (1, ["XADD", key, f"{rng.randrange(1, 99)}-1", "f", "v"]),
        (2, ["PEXPIREAT", key, FAR_AHEAD + rng.randrange(9)]),
        (2, ["PEXPIRETIME", key]),
        (2, ["DEL", key]),
        (3, [rng.choice(["GET", "TYPE", "LLEN", "LPOP"]), key]),
        (2, ["DBSIZE"]),
    ]
    weights, commands = zip(*weighted, strict=True)
    return rng.choices(commands, weights)[0]
