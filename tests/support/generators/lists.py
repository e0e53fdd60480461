CONFIG = {"list-max-listpack-size": 8}

_ODD_NUMBERS = ["x", "1.5", "", 2**63 - 1, -(2**63), 2**63]
_BAD_TIMEOUTS = ["x", -1, "1e100", "inf"]


def _key(rng):
    return f"k{rng.randrange(6)}"


def _item(rng):
    if rng.random() < 0.1:
        return "v" * rng.choice([0, 70, 300, 1000])
    return rng.choice(["a", "b", "c", 1, -20, "twelve bytes"])


def _number(rng):
    return rng.choice(_ODD_NUMBERS) if rng.random() < 0.08 else rng.randint(-6, 6) ** 3 // 4


def _end(rng):
    return "UP" if rng.random() < 0.03 else rng.choice(["LEFT", "RIGHT", "left", "Right"])


def _options(rng, *names):
    words = [word for _ in range(rng.randrange(3)) for word in (rng.choice(names), _number(rng))]
    return words[:-1] if rng.random() < 0.05 else words


def _multi_pop(rng):
    keys = [_key(rng) for _ in range(rng.randint(1, 3))]
    count = _number(rng) if rng.random() < 0.1 else len(keys)
    return [count, *keys, _end(rng), *_options(rng, "COUNT", "count")]


def command(rng):
    key = _key(rng)
    items = [_item(rng) for _ in range(rng.choice([1, 1, 3, 40]))]
    # Only with a bad timeout is a blocking command sure not to wait.
    timeout = rng.choice(_BAD_TIMEOUTS)
    return rng.choice(
        [
            ["LPUSH", key, *items],
            ["RPUSH", key, *items],
            [rng.choice(["LPUSHX", "RPUSHX"]), key, *items],
            [rng.choice(["LPOP", "RPOP", "LLEN"]), key],
            [rng.choice(["LPOP", "RPOP"]), key, *[_number(rng)] * rng.choice([1, 1, 1, 2])],
            ["LRANGE", key, _number(rng), _number(rng)],
            ["LRANGE", key, 0, -1],
            ["LTRIM", key, rng.choice([0, 1, _number(rng)]), rng.choice([-2, _number(rng)])],
            ["LINDEX", key, _number(rng)],
            # Redis cuts LSET's index to 32 bits, and so would take a huge one.
            ["LSET", key, rng.choice(["x", rng.randint(-20, 20)]), _item(rng)],
            ["LINSERT", key, rng.choice(["BEFORE", "after", "x"]), _item(rng), _item(rng)],
            ["LREM", key, _number(rng), _item(rng)],
            ["LPOS", key, _item(rng), *_options(rng, "RANK", "count", "MAXLEN")],
            ["LMOVE", key, _key(rng), _end(rng), _end(rng)],
            ["RPOPLPUSH", key, _key(rng)],
            ["LMPOP", *_multi_pop(rng)],
            rng.choice(
                [
                    [rng.choice(["BLPOP", "BRPOP"]), key, timeout],
                    ["BLMOVE", key, _key(rng), _end(rng), _end(rng), timeout],
                    ["BRPOPLPUSH", key, _key(rng), timeout],
                    ["BLMPOP", timeout, *_multi_pop(rng)],
                ]
            ),
        ]
    )
