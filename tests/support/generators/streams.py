"""Ids are given, since the two servers' clocks differ; replies with times are left out."""

CONFIG = {"stream-node-max-entries": 4}

_TOP = 2**64 - 1
_ODD_IDS = ["-", "+", "", "x", "1-", "-1", "1-2-3", "0-0", "007", f"{_TOP + 1}", "$", "(", "(-"]


def _id(rng):
    chance = rng.random()
    if chance < 0.95:
        return f"{rng.randrange(1, 4)}-{rng.randrange(12)}" if chance < 0.85 else rng.randrange(5)
    return rng.choice(_ODD_IDS)


def _bound(rng, extreme):
    return rng.choice([extreme, extreme, extreme, _id(rng), f"({_id(rng)}"])


def _ids(rng):
    return [_id(rng) for _ in range(rng.choice([1, 2, 8]))]


def _fields(rng):
    usual = ["n", rng.randrange(-9, 9999)]
    return rng.choice([usual] * 9 + [["a", "", "b", "v" * 300], [*usual, "", 1], ["odd"]])


def _policy(rng):
    return rng.choice([[], [], ["KEEPREF"], ["delref"], ["ACKED"], ["ACKED"]])


def counted_ids(rng):
    ids = _ids(rng)
    return ["IDS", rng.choice([len(ids)] * 20 + [0, 1, 9, "x"]), *ids]


def _trim(rng):
    strategy = rng.choice([["MAXLEN", rng.randrange(-1, 25)], ["minid", _id(rng)]])
    # With MINID ~, Redis keeps a node for the sake of an entry that was deleted from its end.
    strategy[1:1] = rng.choice([[], ["="], ["~"] if strategy[0] == "MAXLEN" else []])
    strategy += _policy(rng)
    return strategy + rng.choice([[]] * 6 + [["LIMIT", rng.randrange(-1, 9)], ["MAXLEN", 1]])


def _add(rng, key):
    options = rng.choice([[]] * 8 + [["NOMKSTREAM"], _trim(rng)])
    entry_id = rng.choice([f"{rng.choice([1] * 12 + [2] * 3 + [3])}-*"] * 20 + [_id(rng)])
    return ["XADD", key, *options, entry_id, *_fields(rng)]


def command(rng):
    key, other = (f"k{rng.choice([0, 0, 0, 0, 1, 1, 2, 5])}" for _ in range(2))
    group = rng.choice(["g", "g", "g", "h"])
    consumer = rng.choice(["ann", "bob", "cy"])
    count = rng.choice([[], ["COUNT", 1], ["count", 3], ["COUNT", rng.choice([0, -1, "x"])]])
    low, high = _bound(rng, "-"), _bound(rng, "+")
    position = rng.choice([0, 0, "$", _id(rng)])
    read = rng.choice([[], [], ["ENTRIESREAD", rng.choice([-2, -1, 0])], ["x"]])
    reader = ["XREADGROUP", "GROUP", group, consumer, *count, *rng.choice([[]] * 5 + [["NOACK"]])]
    claim = rng.choice([[], ["FORCE"], ["JUSTID"], ["RETRYCOUNT", 5], ["LASTID", _id(rng)], ["x"]])
    idle = rng.choice([0, 0, 0, 10**9, "x"])
    counters = rng.choice([[], ["ENTRIESADDED", 99], ["MAXDELETEDID", _id(rng)], ["x"]])
    rare = [
        ["DEL", key],
        ["XTRIM", key, *_trim(rng)],
        ["XSETID", key, _id(rng), *counters],
        ["XGROUP", "SETID", key, group, position, *read],
        ["XGROUP", "DESTROY", key, group],
        ["XGROUP", rng.choice(["CREATECONSUMER", "DELCONSUMER"]), key, group, consumer],
    ]
    return rng.choice(
        [
            *(_add(rng, key) for _ in range(10)),
            rng.choice(rare),
            rng.choice(rare),
            ["XDEL", key, *_ids(rng)],
            ["XDELEX", key, *_policy(rng), *counted_ids(rng), *rng.choice([[]] * 9 + [["ACKED"]])],
            ["XACKDEL", key, group, *_policy(rng), *counted_ids(rng)],
            ["XLEN", key],
            ["XRANGE", key, low, high, *count],
            ["XREVRANGE", key, high, low, *count],
            ["XREAD", *count, "STREAMS", key, other, _id(rng), rng.choice([0, "$", ">", "+"])],
            ["XGROUP", "CREATE", key, group, position, *rng.choice([[], ["MKSTREAM"]]), *read],
            [*reader, "STREAMS", key, ">"],
            [*reader, "STREAMS", key, other, rng.choice([0, ">", _id(rng)]), ">"],
            ["XACK", key, group, *_ids(rng)],
            ["XPENDING", key, group],
            ["XCLAIM", key, group, consumer, idle, *_ids(rng), *claim],
            ["XAUTOCLAIM", key, group, consumer, idle, low, *count, *rng.choice([[], ["JUSTID"]])],
            ["XINFO", "GROUPS", key],
            ["XINFO", "GROUPS", key],
        ]
    )
