"""Geo: finding the places within a circle or a box."""

from functools import partial
from typing import Final, final

from mypy_extensions import i64

from shardkv.commands.call import Call
from shardkv.commands.command import ALSO_READS, GROWS, READONLY, WRITE
from shardkv.commands.families.geo import reply_distance, reply_position
from shardkv.commands.families.geo_query import AREA_OPTIONS, STORE_KEY, STOREDIST_FLAG, GeoQuery
from shardkv.commands.keyspec import KeySpec, key, keys_after
from shardkv.commands.table import Family
from shardkv.store.zset import zset_from, zset_or_new

command: Final = Family("geo", "geo")

_BATCH: Final = 128
_UNIT: Final = "<M | KM | FT | MI>"
_WITH: Final = "[WITHCOORD] [WITHDIST] [WITHHASH]"
_RADIUS: Final = f"radius {_UNIT} {_WITH} [COUNT count [ANY]] [ASC | DESC]"
_STORE: Final = "[STORE key | STOREDIST key]"
_SEARCH: Final = (
    "<FROMMEMBER member | FROMLONLAT longitude latitude> "
    f"<BYRADIUS radius {_UNIT} | BYBOX width height {_UNIT}> [ASC | DESC] [COUNT count [ANY]]"
)


@final
class _Match:
    def __init__(self, member: bytes, score: float, metres: float) -> None:
        self.member = member
        self.score = score
        self.metres = metres


def _gather(query: GeoQuery) -> list[_Match]:
    matches: list[_Match] = []
    places = query.places
    for low, high in query.area.score_ranges():
        stop = places.score_rank(high, False)
        for start in range(places.score_rank(low, False), stop, _BATCH):
            members: list[bytes] = []
            scores: list[float] = []
            places.read(start, min(start + _BATCH, stop), members, scores)
            for at in range(i64(len(members))):
                metres = query.area.distance_within(scores[at])
                if metres >= 0:
                    matches.append(_Match(members[at], scores[at], metres))
                    if query.any and len(matches) == query.count:
                        return matches
    return matches


def _metres(match: _Match) -> float:
    return match.metres


def _search(call: Call, query: GeoQuery, event: bytes) -> None:
    matches = _gather(query)
    if query.ascending or query.descending:
        matches.sort(key=_metres, reverse=query.descending)
    if 0 < query.count < len(matches):
        matches = matches[: query.count]
    if query.destination is None:
        _reply_matches(call, query, matches)
        return
    unit = query.area.unit
    scores = [match.metres / unit if query.stores_distance else match.score for match in matches]
    result = zset_from([match.member for match in matches], scores)
    call.db.replace(query.destination, result, event)
    call.reply.integer(len(matches))


def _reply_matches(call: Call, query: GeoQuery, matches: list[_Match]) -> None:
    reply = call.reply
    extras = query.extras()
    reply.array(len(matches))
    for match in matches:
        if extras:
            reply.array(1 + extras)
        reply.bulk(match.member)
        if query.with_distance:
            reply_distance(reply, match.metres / query.area.unit)
        if query.with_hash:
            reply.integer(int(match.score))
        if query.with_position:
            reply_position(reply, match.score)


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
    """The key after the last `keyword`: that is the one written, and so the one to authorise."""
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
    "Returns the places within a circle or a box.",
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
    "Stores the places within a circle or a box under another key.",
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
