"""Bitmaps and bit fields."""


def command(rng):
    key, other, third = (f"k{rng.randrange(6)}" for _ in range(3))
    runs = [rng.choice([b"\0", b"\xff", b"\x18"]) * rng.choice([0, 1, 3, 90]) for _ in range(3)]
    span = [_index(rng), _index(rng), rng.choice(["BIT", "bit", "BYTE", "WORD"])]
    bit = rng.choice([0, 1] * 9 + [2, "x"])
    more = [f"k{rng.randrange(6)}" for _ in range(rng.randrange(3))]
    steps = [part for _ in range(rng.randrange(4)) for part in _step(rng)]
    return rng.choice(
        [
            ["SET", key, b"".join(runs)],
            [rng.choice(["GET", "DEL"]), key],
            ["SETBIT", key, _offset(rng), bit],
            ["GETBIT", key, _offset(rng)],
            ["BITCOUNT", key, *span[: rng.randrange(4)]],
            ["BITPOS", key, bit, *span[: rng.randrange(4)]],
            ["BITOP", rng.choice(["AND", "or", "XOR", "NOT", "NAND"]), key, other, third],
            ["BITOP", rng.choice(["AND", "NOT", "DIFF", "ONE"]), key, other],
            ["BITOP", rng.choice(["DIFF", "diff1", "ANDOR", "ONE"]), key, other, third, *more],
            ["BITFIELD", key, *steps],
            ["BITFIELD", key, "OVERFLOW", rng.choice(["SAT", "fail", "WRAP", "NO"]), *steps],
            ["BITFIELD_RO", key, *_step(rng)],
        ]
    )


def _index(rng):
    reach = rng.choice([4, 30, 2000])
    return rng.randint(-reach, reach)


def _offset(rng):
    return rng.choice([rng.randrange(40)] * 9 + [rng.randrange(2000)] * 9 + [-1, 2**32, "x"])


def _step(rng):
    encoding = rng.choice("iu") + str(rng.choice([1, 3, 8, 13, 32, 63, 64]))
    offset = rng.choice([_offset(rng), f"#{rng.randrange(5)}"])
    verb = rng.choice(["GET", "set", "INCRBY"])
    reach = rng.choice([4, 300, 2**33, 2**62])
    return [verb, encoding, offset, rng.randint(-reach, reach)][: 3 if verb == "GET" else 4]
