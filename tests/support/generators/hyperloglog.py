CONFIG = {"hll-sparse-max-bytes": 400}


def _key(rng):
    return f"k{rng.randrange(6)}"


def command(rng):
    roll = rng.random()
    if roll < 0.5:
        count = rng.choice([0, 1, 1, 3, 30])
        return ["PFADD", _key(rng), *[rng.randbytes(rng.randrange(20)) for _ in range(count)]]
    if roll < 0.56:
        keys = [_key(rng) for _ in range(rng.randint(1, 3))]
        return [rng.choice(["PFCOUNT", "PFMERGE"]), *keys]
    return [rng.choice(["PFCOUNT", "GET", "GET", "STRLEN", "DEL"]), _key(rng)]
