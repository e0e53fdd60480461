"""Geo: finding the places within a circle, a box or a polygon."""

from functools import partial
from typing import Final

from librt.vecs import vec
from mypy_extensions import i64

from shardkv.commands.common.effects import log_result
from shardkv.commands.zsets.geo import reply_distance, reply_position
from shardkv.commands.zsets.geo_query import AREA_OPTIONS, STORE_KEY, STOREDIST_FLAG, GeoQuery
from shardkv.engine.call import Call
from shardkv.engine.command import ALSO_READS, GROWS, READONLY, WRITE
from shardkv.engine.keyspec import KeySpec, key, keys_after
from shardkv.engine.registry import Family
from shardkv.protocol.reply import Reply
from shardkv.store.types.zset.area_search import places_within
from shardkv.store.types.zset.scored_range import RangeBuilder, ScoredRange
from shardkv.store.types.zset.sort import ascending
from shardkv.store.types.zset.zset import zset_of, zset_or_new

command: Final = Family("geo", "geo")

_UNIT: Final = "<M | KM | FT | MI>"
_WITH: Final = "[WITHCOORD] [WITHDIST] [WITHHASH]"
_RADIUS: Final = f"radius {_UNIT} {_WITH} [COUNT count [ANY]] [ASC | DESC]"
_STORE: Final = "[STORE key | STOREDIST key]"
_SEARCH: Final = (
    "<<FROMMEMBER member | FROMLONLAT longitude latitude>"
    f" <BYRADIUS radius {_UNIT} | BYBOX width height {_UNIT}>"
    " | BYPOLYGON num-vertices lon1 lat1 lon2 lat2 lon3 lat3 [lon lat ...]>"
    " [ASC | DESC] [COUNT count [ANY]]"
)


def _choose(query: GeoQuery, matches: ScoredRange) -> vec[i64]:
    """The positions of the matches that are wanted, in their order."""
    positions = matches.positions()
    if not (query.ascending or query.descending):
        return positions
    sign = 1.0 if query.ascending else -1.0
    area = query.area
    order = ascending(vec[float]([sign * area.metres_to(matches.score(at)) for at in positions]))
    if 0 < query.count < len(order):
        order = order[: query.count]
    return vec[i64]([positions[place] for place in order])


def _search(call: Call, query: GeoQuery, event: bytes) -> None:
    matches = places_within(query.places, query.area, query.count if query.any else 0)
    chosen = _choose(query, matches)
    if query.destination is None:
        call.reply.array(len(chosen))
        for at in chosen:
            _reply_match(call.reply, query, matches, at)
        return
    out = RangeBuilder()
    for at in chosen:
        score, member, _next = matches.read(at)
        if query.stores_distance:
            score = query.area.metres_to(score) / query.area.unit
        out.add(score, member)
    call.db.replace(query.destination, zset_of(call.db.limits, out.build().in_order()), event)
    if query.area.polygon is not None:
        log_result(call, query.destination)
    call.reply.integer(len(chosen))


def _reply_match(reply: Reply, query: GeoQuery, matches: ScoredRange, at: i64) -> None:
    score = matches.score(at)
    extras = query.extras()
    if extras:
        reply.array(1 + extras)
    matches.reply_member(reply, at)
    if query.with_distance:
        reply_distance(reply, query.area.metres_to(score) / query.area.unit)
    if query.with_hash:
        reply.integer(int(score))
    if query.with_position:
        reply_position(reply, score)


def _around_position(call: Call, accepted: i64) -> None:
    args = call.args
    query = GeoQuery(zset_or_new(call.db, args[0]))
    query.centre_on_position(args[1], args[2])
    query.set_radius(args[3], args[4])
    query.parse_options(call.name, args, 5, accepted)
    _search(call, query, b"georadiusstore")


def _around_member(call: Call, accepted: i64) -> None:
    args = call.args
    query = GeoQuery(zset_or_new(call.db, args[0]))
    if query.places.size():  # Redis does not read the radius for a missing key
        query.centre_on_member(args[1])
        query.set_radius(args[2], args[3])
    query.parse_options(call.name, args, 4, accepted)
    _search(call, query, b"georadiusstore")


def _find_destination(keyword: bytes, first: int, args: list[bytes]) -> list[tuple[int, str]]:
    """Find the key after the last `keyword`. That one is written, so ACL rules must check it."""
    found: list[tuple[int, str]] = []
    position = first
    while position < len(args):
        option = args[position - 1].upper()
        if option == keyword:
            found = [(position + 1, "OW update")]
        position += 2 if option in (b"STORE", b"STOREDIST") else 1
    return found


def _radius_keys(options_from: int) -> list[KeySpec]:
    specs = key("RO access")
    for keyword in [b"STORE", b"STOREDIST"]:
        specs += keys_after("OW update", keyword, options_from)
        specs[-1].finder = partial(_find_destination, keyword, options_from)
    return specs


@command(
    f"GEOSEARCH key {_SEARCH} {_WITH}",
    "Returns the places within a circle, a box or a polygon.",
    arity=-7,
    flags=READONLY,
    keys=key("RO access"),
)
def geosearch(call: Call) -> None:
    query = GeoQuery(zset_or_new(call.db, call.args[0]))
    query.parse_options(call.name, call.args, 1, AREA_OPTIONS)
    _search(call, query, b"")


@command(
    f"GEOSEARCHSTORE destination source {_SEARCH} [STOREDIST]",
    "Stores the places within a circle, a box or a polygon under another key.",
    arity=-8,
    flags=WRITE | GROWS | ALSO_READS,
    keys=key("OW update") + key("RO access", 2),
)
def geosearchstore(call: Call) -> None:
    query = GeoQuery(zset_or_new(call.db, call.args[1]))
    query.destination = call.args[0]
    query.parse_options(call.name, call.args, 2, AREA_OPTIONS | STOREDIST_FLAG)
    _search(call, query, b"geosearchstore")


@command(
    f"GEORADIUS key longitude latitude {_RADIUS} {_STORE}",
    "Returns or stores the places within a distance of a position.",
    arity=-6,
    flags=WRITE | GROWS | ALSO_READS,
    keys=_radius_keys(6),
)
def georadius(call: Call) -> None:
    _around_position(call, STORE_KEY)


@command(
    f"GEORADIUS_RO key longitude latitude {_RADIUS}",
    "Returns the places within a distance of a position.",
    arity=-6,
    flags=READONLY,
    keys=key("RO access"),
)
def georadius_ro(call: Call) -> None:
    _around_position(call, 0)


@command(
    f"GEORADIUSBYMEMBER key member {_RADIUS} {_STORE}",
    "Returns or stores the places within a distance of a member.",
    arity=-5,
    flags=WRITE | GROWS | ALSO_READS,
    keys=_radius_keys(5),
)
def georadiusbymember(call: Call) -> None:
    _around_member(call, STORE_KEY)


@command(
    f"GEORADIUSBYMEMBER_RO key member {_RADIUS}",
    "Returns the places within a distance of a member.",
    arity=-5,
    flags=READONLY,
    keys=key("RO access"),
)
def georadiusbymember_ro(call: Call) -> None:
    _around_member(call, 0)
