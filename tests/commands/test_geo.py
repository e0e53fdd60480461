import random

import pytest

from shardkv.commands.zsets.geo import format_degrees
from shardkv.engine.registry import COMMANDS
from shardkv.store.types.zset.geohash import Area, Sieve, distance, position_of, score_of
from support.resp import Error


@pytest.fixture(autouse=True)
def sicily(r):
    assert r("GEOADD g 13.361389 38.115556 Palermo 15.087269 37.502669 Catania") == 2


def test_numbers_are_those_of_redis(r, local):
    assert r("ZSCORE g Palermo") == b"3479099956230698"
    assert r("GEOPOS g Palermo x") == [[b"13.36138933897018433", b"38.11555639549629859"], None]
    assert r("GEOHASH g Palermo Catania x") == [b"sqc8b49rny0", b"sqdtr74hyu0", None]
    assert r("GEODIST g Palermo Catania") == b"166274.1516"
    assert r("GEODIST g Palermo Catania MI") == b"103.3182"
    assert r("GEODIST g Palermo Palermo") == b"0.0000"
    assert r("GEODIST g Palermo x") is None
    position = local.client(resp3=True)("GEOPOS g Palermo")
    assert position == [[13.36138933897018433, 38.11555639549629859]]


def test_a_bad_position_adds_nothing(r):
    refusal = Error("ERR invalid longitude,latitude pair 1.000000,86.000000")
    assert r("GEOADD g 1 1 a 1 86 b") == refusal
    assert r("ZCARD g") == 2


def test_searches(r):
    assert r("GEORADIUS g 15 37 200 km WITHDIST DESC") == [
        [b"Palermo", b"190.4424"],
        [b"Catania", b"56.4413"],
    ]
    assert r("GEOSEARCH g FROMLONLAT 15 37 BYBOX 400 400 km COUNT 1") == [b"Catania"]
    assert r("GEOSEARCH g FROMLONLAT 15 37 BYBOX 400 200 km") == [b"Catania"]
    assert r("GEORADIUSBYMEMBER_RO g Palermo 0 m WITHCOORD WITHHASH") == [
        [b"Palermo", 3479099956230698, [b"13.36138933897018433", b"38.11555639549629859"]]
    ]
    assert r("GEORADIUS g 13 38 inf km ASC") == [b"Palermo", b"Catania"]
    assert r("GEORADIUS_RO g 15 37 200 km STORE d") == Error("ERR syntax error")


def test_storing(r):
    assert r("GEOSEARCHSTORE d g FROMLONLAT 15 37 BYRADIUS 100 km STOREDIST") == 1
    assert float(r("ZSCORE d Catania")) == pytest.approx(56.4412578701582)
    assert r("GEORADIUSBYMEMBER g Palermo 1 km STORE g") == 1
    assert r("ZRANGE g 0 -1 WITHSCORES") == [b"Palermo", b"3479099956230698"]
    assert r("GEORADIUS missing 0 0 1 km STORE d") == 0
    assert r("EXISTS d") == 0


@pytest.mark.parametrize("score", ["inf", "-inf", "-1", "1e300", "0.5"])
def test_any_score_is_some_place(r, score):
    r("ZADD", "g", score, "odd")
    [[longitude, latitude]] = r("GEOPOS g odd")
    assert abs(float(longitude)) <= 180
    assert abs(float(latitude)) < 86
    assert isinstance(r("GEORADIUSBYMEMBER g odd 10 km"), list)


def test_a_search_finds_what_measuring_every_place_finds(r):
    rng = random.Random(5)
    places = {b"%d" % n: (rng.uniform(-180, 180), rng.uniform(-70, 70)) for n in range(600)}
    r("GEOADD", "world", *(word for name, at in places.items() for word in (*at, name)))
    stored = {name: position_of(score_of(*at)) for name, at in places.items()}
    for _ in range(60):
        centre, metres = (rng.uniform(-180, 180), rng.uniform(-60, 60)), 10 ** rng.uniform(5, 7.3)
        expected = [name for name, at in stored.items() if distance(*centre, *at) <= metres]
        assert sorted(r("GEORADIUS", "world", *centre, metres, "m")) == sorted(expected)


@pytest.mark.parametrize(
    ("options", "written"),
    [("STORE a STORE b", b"b"), ("STOREDIST store STORE b", b"b"), ("ASC storedist a", b"a")],
)
def test_the_key_that_is_written_is_among_the_declared_keys(r, options, written):
    args = f"g 15 37 200 km {options}".encode().split()
    assert r("GEORADIUS", *args) == 2
    assert r("EXISTS", written) == 1
    assert (written, "OW update") in COMMANDS[b"georadius"].locate_keys(args)


def test_degrees_have_seventeen_exact_places():
    rng = random.Random(0)
    for bits in [*range(53)] * 30:
        for degrees in position_of(float(rng.getrandbits(bits))):
            assert format_degrees(degrees) == (b"%.17f" % degrees).rstrip(b"0").rstrip(b".")


def test_the_sieve_agrees_with_measuring():
    rng = random.Random(0)
    inside = 0
    for _ in range(4000):
        area = Area()
        area.longitude = rng.choice([rng.uniform(-180, 180), 180.0, -180.0])
        area.latitude = rng.uniform(-85, 85)
        area.is_box = rng.random() < 0.5
        degrees = 10 ** rng.uniform(-5, 2)
        area.half_width = area.half_height = degrees * 111_000
        longitude = (area.longitude + rng.uniform(-3, 3) * degrees + 180) % 360 - 180
        latitude = max(-85, min(area.latitude + rng.uniform(-1, 1) * degrees, 85))
        score = score_of(longitude, latitude)
        sieve = Sieve(area)
        holds = area.holds(*position_of(score))
        assert sieve.passes(score) == holds
        if holds:
            inside += 1
            assert sieve.narrow(score, score + 1) == (score, score + 1)
    assert inside > 1000
