"""Geo: adding places to a sorted set and reading them back."""

from typing import Final

from librt.strings import BytesWriter
from librt.vecs import append, vec
from mypy_extensions import i64

from shardkv.commands.zsets.zsets import CH, NX, XX, add_members, parse_add_options
from shardkv.engine.call import Call
from shardkv.engine.command import GROWS, READONLY, WRITE
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import parse_float, write_digits, write_fraction
from shardkv.protocol.reply import Reply
from shardkv.store.types.zset.geohash import (
    MAX_LATITUDE,
    MAX_LONGITUDE,
    distance,
    position_of,
    score_of,
    standard_geohash,
)
from shardkv.store.types.zset.zset import zset_or_new

command: Final = Family("geo", "geo")

_METRES_IN: Final = {b"m": 1.0, b"km": 1000.0, b"ft": 0.3048, b"mi": 1609.34}
_PLACES: Final = 17
_FRACTION_BITS: Final = 56
_ONE: Final = 1 << _FRACTION_BITS
_scratch: Final = BytesWriter()


def parse_position(longitude_text: bytes, latitude_text: bytes) -> tuple[float, float]:
    longitude = parse_float(longitude_text)
    latitude = parse_float(latitude_text)
    if abs(longitude) > MAX_LONGITUDE or abs(latitude) > MAX_LATITUDE:
        raise ReplyError(b"ERR invalid longitude,latitude pair %f,%f" % (longitude, latitude))
    return longitude, latitude


def parse_unit(name: bytes) -> float:
    """Metres in a unit."""
    metres = _METRES_IN.get(name) or _METRES_IN.get(name.lower())
    if metres is None:
        raise ReplyError(b"ERR unsupported unit provided. please use M, KM, FT, MI")
    return metres


def reply_distance(reply: Reply, length: float) -> None:
    """Four decimal places, as a string in either protocol."""
    scaled: i64 = round(length * 10000.0)
    out = _scratch
    out.truncate(0)
    write_digits(out, scaled // 10000)
    # A leading 1 keeps the fraction's leading zeros, and is then overwritten by the point.
    write_digits(out, 10000 + scaled % 10000)
    out[len(out) - 5] = 46
    reply.bulk(out.getvalue())


def reply_position(reply: Reply, score: float) -> None:
    longitude, latitude = position_of(score)
    reply.array(2)
    _reply_degrees(reply, longitude)
    _reply_degrees(reply, latitude)


def format_degrees(degrees: float) -> bytes:
    """Format with 17 decimal places, without trailing zeros. Angles are multiples of 2**-56."""
    whole: i64 = int(abs(degrees))
    rest: i64 = int((abs(degrees) - float(whole)) * float(_ONE))
    fraction: i64 = 0
    for _place in range(i64(_PLACES)):
        rest *= 10
        fraction = fraction * 10 + (rest >> _FRACTION_BITS)
        rest &= _ONE - 1
    if rest * 2 + (fraction & 1) > _ONE:  # a tie goes to the even digit
        fraction += 1
    out = _scratch
    out.truncate(0)
    if degrees < 0:
        out.write(b"-")
    write_digits(out, whole)
    write_fraction(out, fraction, _PLACES)
    return out.getvalue()


def _reply_degrees(reply: Reply, degrees: float) -> None:
    text = format_degrees(degrees)
    if reply.resp3:
        reply.raw(b"," + text + b"\r\n")
    else:
        reply.bulk(text)


@command(
    "GEOADD key [NX | XX] [CH] longitude latitude member [longitude latitude member ...]",
    "Adds places to a sorted set, or moves them.",
    arity=-5,
    flags=WRITE | GROWS,
    keys=key("RW update"),
)
def geoadd(call: Call) -> None:
    args = call.args
    options, first = parse_add_options(args, NX | XX | CH)
    end: i64 = len(args)
    if first == end or (end - first) % 3 or (options & NX and options & XX):
        raise ReplyError(SYNTAX)
    scores = vec[float]()
    for at in range(first, end, 3):
        longitude, latitude = parse_position(args[at], args[at + 1])
        scores = append(scores, score_of(longitude, latitude))
    add_members(call, options, scores, first + 2, 3)


@command(
    "GEOPOS key [member [member ...]]",
    "Returns the longitude and latitude of places.",
    arity=-2,
    flags=READONLY,
    keys=key("RO access"),
)
def geopos(call: Call) -> None:
    places = zset_or_new(call.db, call.args[0])
    call.reply.array(len(call.args) - 1)
    for member in call.args[1:]:
        score = places.score(member)
        if score is None:
            call.reply.null_array()
        else:
            reply_position(call.reply, score)


@command(
    "GEOHASH key [member [member ...]]",
    "Returns places as geohash strings.",
    arity=-2,
    flags=READONLY,
    keys=key("RO access"),
)
def geohash(call: Call) -> None:
    places = zset_or_new(call.db, call.args[0])
    call.reply.array(len(call.args) - 1)
    for member in call.args[1:]:
        score = places.score(member)
        call.reply.bulk_or_null(None if score is None else standard_geohash(score))


@command(
    "GEODIST key member1 member2 [M | KM | FT | MI]",
    "Returns the distance between two places.",
    arity=-4,
    flags=READONLY,
    keys=key("RO access"),
)
def geodist(call: Call) -> None:
    args = call.args
    if len(args) > 4:
        raise ReplyError(SYNTAX)
    unit = parse_unit(args[3]) if len(args) == 4 else 1.0
    places = zset_or_new(call.db, args[0])
    origin = places.score(args[1])
    target = places.score(args[2])
    if origin is None or target is None:
        call.reply.null()
        return
    longitude, latitude = position_of(origin)
    to_longitude, to_latitude = position_of(target)
    reply_distance(call.reply, distance(longitude, latitude, to_longitude, to_latitude) / unit)
