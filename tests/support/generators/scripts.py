"""EVAL: conversions both ways, errors with their lines, and the bundled libraries."""

import hashlib

CALLS = [
    "'get', KEYS[1]",
    "'set', KEYS[1], ARGV[1]",
    "'incrby', KEYS[1], #ARGV[1] / 2",
    "'hset', KEYS[1], 'field', ARGV[1]",
    "'hmget', KEYS[1], 'field', 'none'",
    "'zadd', KEYS[1], #ARGV[1] / 4, ARGV[1]",
    "'zrange', KEYS[1], 0, -1, 'withscores'",
    "'zscore', KEYS[1], ARGV[1]",
    "'type', KEYS[1]",
    "'del', KEYS[1]",
    "'get'",
    "'get', {}",
    "'nothing'",
    "'multi'",
]
SCALARS = [
    *["0", "-1", "127", "-129", "65536", "2^40", "-2^31", "0.5", "-0.1", "1e13", "true", "false"],
    *["ARGV[1]", "''", r"'a/\"\n\200'", "('x'):rep(40)"],
]
TAGGED = ["{ok='fine'}", "{double=1.5}", "{big_number='12'}", "{map={a=1}}", "{set={a=1}}"]
JSON_PIECES = [
    *["[", "]", "{", "}", ",", ":", " ", '"k":', '"a"', '"', "1", "-2.5e1", "0", "null", "true"],
    *[r'"\u00e9\n"', r'"\ud83d\ude00"', r'"\x"', "x"],
]


def value(rng, leaves=SCALARS, depth=0):
    if depth == 2 or rng.random() < 0.5:
        return rng.choice(leaves)
    if rng.random() < 0.3:
        return f"{{name={value(rng, leaves, depth + 1)}}}"
    return "{" + ", ".join(value(rng, leaves, depth + 1) for _ in range(rng.randint(1, 3))) + "}"


def expression(rng):
    number, other = rng.randint(-(2**33), 2**33), rng.randint(-40, 2**32)
    layout = rng.choice(["", ">", "!4"]) + "".join(
        rng.choices(["b", "H", "i3", "l", "f", "d"], k=2)
    )
    packed = f"struct.pack('{layout}', {number}, {other} / 8)"
    operation = rng.choice(["band", "bor", "bxor", "lshift", "rshift", "arshift", "rol", "ror"])
    return rng.choice(
        [
            *[f"redis.{rng.choice(['call', 'pcall'])}({rng.choice(CALLS)})"] * 5,
            value(rng, SCALARS + TAGGED),
            f"cjson.encode({value(rng)})",
            f"cjson.decode(cjson.encode({value(rng)}))",
            "cjson.decode(ARGV[2])",
            f"cmsgpack.pack({value(rng)})",
            f"cjson.encode((cmsgpack.unpack(cmsgpack.pack({value(rng)}))))",
            f"{{{packed}, struct.unpack('{layout}', {packed})}}",
            f"bit.{operation}({number}, {other})",
        ]
    )


def command(rng):
    body = rng.choice(["", "", "redis.setresp(3)\n", "#!lua\n"]) + "return " + expression(rng)
    json = "".join(rng.choices(JSON_PIECES, k=rng.randint(1, 4)))
    arguments = [1, f"k{rng.randrange(6)}", rng.choice(["7", "abc", "de"]), json]
    if rng.random() < 0.05:
        return ["EVALSHA", hashlib.sha1(b"never sent").hexdigest(), *arguments]
    return [rng.choice(["EVAL"] * 5 + ["EVAL_RO"]), body, *arguments]
