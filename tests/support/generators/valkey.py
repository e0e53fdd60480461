"""What Valkey has and Redis lacks, and what both added. It is compared with Valkey."""

import math

from support.generators.geo import REGIONS
from support.generators.keys import FAR_AHEAD

UNORDERED = {"ZSCAN"}


def command(rng):
    return rng.choice([_string, _hash, _place])(rng)


def _lifetime(rng):
    return rng.choice([[], [], ["KEEPTTL"], ["EXAT", FAR_AHEAD + rng.randrange(9)]])


def _string(rng):
    key, other = (rng.choice(["s0", "s1", "s2", "h0"]) for _ in range(2))
    value, old = (rng.choice(["a", "b", ""]) for _ in range(2))
    return rng.choice(
        [
            ["SET", key, value, "IFEQ", old, *rng.choice([[], ["GET"], ["NX"]]), *_lifetime(rng)],
            ["DELIFEQ", key, old],
            [
                "MSETEX",
                2,
                key,
                value,
                other,
                old,
                *rng.choice([[], ["NX"], ["xx"]]),
                *_lifetime(rng),
            ],
            ["PEXPIRETIME", key],
        ]
    )


def _hash(rng):
    key = rng.choice(["h0", "h1"])
    names = rng.sample("abcd", 2)
    conditions = rng.choice([[], ["NX"], ["xx"], ["NX", "XX"]]) + rng.choice([[], ["FNX"], ["FXX"]])
    block = ["FIELDS", 2, names[0], rng.randrange(9), names[1], rng.randrange(9)]
    return rng.choice(
        [
            *[["HSETEX", key, *conditions, *_lifetime(rng), *block]] * 3,
            [rng.choice(["HGETDEL", "HEXPIRETIME"]), key, "FIELDS", 2, *names],
            ["DEL", key],
        ]
    )


def _place(rng):
    centre = rng.choice(REGIONS)
    spread = rng.choice([0.05, 1, 5, 40])
    corners = [_near(rng, centre, spread) for _ in range(rng.choice([2, 3, 3, 4, 7]))]
    if rng.random() < 0.7:  # The others cross themselves.
        corners.sort(key=lambda at: math.atan2(at[1] - centre[1], at[0] - centre[0]))
    count = rng.choice([len(corners)] * 20 + [9, "x"])
    polygon = ["BYPOLYGON", count, *(degrees for corner in corners for degrees in corner)]
    options = rng.choice([[], ["ASC"], ["desc", "COUNT", 3], ["COUNT", 2, "ANY"]])
    options += rng.choice([[]] * 20 + [["FROMLONLAT", 1, 1], ["BYRADIUS", 1, "m"]])
    return rng.choice(
        [
            *[["GEOADD", "places", *_near(rng, centre, spread), f"p{rng.randrange(300)}"]] * 3,
            ["GEOSEARCH", "places", *polygon, *options, *rng.choice([[], ["WITHDIST"]])],
            ["GEOSEARCHSTORE", "inside", "places", *polygon, *options],
            ["ZSCAN", "inside", 0, "COUNT", 1000, "NOSCORES"],
        ]
    )


def _near(rng, centre, spread):
    return [
        round(max(-limit, min(limit, degrees + rng.uniform(-spread, spread))), 6)
        for degrees, limit in zip(centre, (179.99, 85), strict=True)
    ]
