"""Geo. Positions are not asked for: Redis 8 prints fewer of their digits than Redis 7."""

# Keys of their own, since the order of places at equal distances is not defined.
KEYS = ["places0", "places1", "places2"]
REGIONS = [(13.4, 38.1), (179.9, 0.0), (-179.9, -60.0), (0.0, 0.0), (20.0, 84.0), (-70.0, -75.0)]


def command(rng):
    key = rng.choice(KEYS)
    members = [f"p{rng.randrange(40)}" for _ in range(3)]
    conditions = rng.sample(["NX", "xx", "CH"], rng.choice([0, 0, 0, 1, 2]))
    places = [word for member in members for word in (*_position(rng), member)]
    radius = [_length(rng), _unit(rng)]
    centre = rng.choice([["FROMMEMBER", members[0]], ["fromlonlat", *_position(rng)]])
    shape = rng.choice([["BYRADIUS", *radius], ["BYBOX", _length(rng), *radius]])
    order = rng.choice([[], ["ASC"], ["desc"]])
    order += rng.choice([[], [], ["COUNT", rng.randrange(5)], ["COUNT", 3, "ANY"]])
    extras = rng.sample(["WITHDIST", "withhash"], rng.choice([0, 0, 1, 2]))
    store = rng.choice([[], [], ["STORE", "nearby"], ["STOREDIST", "nearby"]])
    suffix = rng.choice(["", "", "_RO"])
    words = rng.choice(
        [
            *[["GEOADD", key, *conditions, *places]] * 3,
            ["GEOHASH", key, *members],
            ["GEODIST", key, *members[:2], *rng.choice([[], [_unit(rng)]])],
            *[["GEOSEARCH", key, *centre, *shape, *order, *extras]] * 2,
            ["GEOSEARCHSTORE", "nearby", key, *shape, *centre, *order, *store[:1]],
            ["GEORADIUS" + suffix, key, *_position(rng), *radius, *order, *extras, *store],
            ["GEORADIUSBYMEMBER" + suffix, key, members[0], *radius, *order, *extras, *store],
            ["ZRANGE", "nearby", 0, -1],
        ]
    )
    return rng.choice([words[:-1], [*words, "ANY"]]) if rng.random() < 0.05 else words


def _position(rng):
    spread = rng.choice([0.001, 0.09, 0.09, 1, 30])
    return [round(degrees + rng.uniform(-spread, spread), 7) for degrees in rng.choice(REGIONS)]


def _length(rng):
    return rng.choice([round(10 ** rng.uniform(0, 4.6), 2)] * 30 + [0, -1, "x"])


def _unit(rng):
    return rng.choice(["km"] * 12 + ["KM", "m", "ft", "mi", "mi", "yd"])
