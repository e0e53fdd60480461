UNORDERED = {"SMEMBERS", "SINTER", "SUNION", "SDIFF", "SRANDMEMBER", "SPOP", "SSCAN"}
CONFIG = {"set-max-intset-entries": 14, "set-max-listpack-entries": 11}

_WIDE = [-32769, 32768, 2**31, -(2**31) - 1, 2**63 - 1, -(2**63)]
_WORDS = ["", "a", "b", "c", "01", "-0", "+1", 2**63, "m" * 300]


def _member(rng):
    chance = rng.random()
    if chance < 0.9:
        return rng.randrange(-4, 14)
    return rng.choice(_WIDE if chance < 0.95 else _WORDS)


def _members(rng):
    return [_member(rng) for _ in range(rng.choice([1, 1, 2, 3, 9, 20]))]


def command(rng):
    key = f"k{rng.randrange(6)}"
    keys = [f"k{rng.randrange(6)}" for _ in range(rng.randint(1, 3))]
    limit = rng.choice([[], ["LIMIT", 0], ["limit", 2], ["LIMIT", -1], ["LIMIT"]])
    return rng.choice(
        [
            ["SADD", key, *_members(rng)],
            ["SADD", key, *_members(rng)],
            ["SADD", key, _member(rng)],
            ["SREM", key, *_members(rng)],
            ["SMOVE", key, keys[0], _member(rng)],
            ["SISMEMBER", key, _member(rng)],
            ["SMISMEMBER", key, *_members(rng)],
            [rng.choice(["SCARD", "SMEMBERS", "DEL"]), key],
            [rng.choice(["SINTER", "SUNION", "SDIFF"]), *keys],
            [rng.choice(["SINTERSTORE", "SUNIONSTORE", "SDIFFSTORE"]), key, *keys],
            ["SINTERCARD", rng.choice([len(keys), len(keys), 0, 9]), *keys, *limit],
            ["SRANDMEMBER", key, *rng.choice([[0], [1000], ["x"], [-(2**63)], [1, 1]])],
            ["SPOP", key, *rng.choice([[0], [1000], ["x"], [-1], [1, 1]])],
            ["SSCAN", key, 0, "COUNT", 1000, *rng.choice([[], ["MATCH", "1*"], ["MATCH"]])],
        ]
    )
