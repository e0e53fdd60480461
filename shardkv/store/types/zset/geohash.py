"""Positions on the Earth as sorted-set scores.

A score interleaves 26 bits of longitude with 26 of latitude, so each cell of a coarser grid is one
range of scores. Floating-point operations are in the same order as in Redis, so that results have
the same digits.
"""

import math
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64, mypyc_attr, u8

from shardkv.store.types.zset.polygon import Polygon

MAX_LONGITUDE: Final = 180.0
MAX_LATITUDE: Final = 85.05112878  # where the Web Mercator map ends

_FINEST: Final = 26  # a grid of level n has 2**n cells each way
_FINEST_SHARE: Final = 1.4901161193847656e-08  # 2**-26
_EARTH_RADIUS: Final = 6372797.560856
_HALF_EQUATOR: Final = 20037726.37
_DEGREE: Final = 0.017453292519943295
_ROUNDING_MARGIN: Final = 1.0  # Metres. Two ways to compute one distance differ by far less.
_TWO_TO_63: Final = 9223372036854775808.0
_COLUMN_BITS: Final = 0x2AAAAAAAAAAAAAAA
_ROW_BITS: Final = 0x1555555555555555
_arcsine: Final = math.asin  # Bound once, to save a lookup in the module at each call.
_BASE32: Final = b"0123456789bcdefghjkmnpqrstuvwxyz"
# A cell and its neighbours, as steps east and north. Unsorted results come in this order.
_AROUND: Final = [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, 1), (1, -1), (-1, -1)]


def _spread(bits: i64) -> i64:
    bits = (bits | bits << 16) & 0x0000FFFF0000FFFF
    bits = (bits | bits << 8) & 0x00FF00FF00FF00FF
    bits = (bits | bits << 4) & 0x0F0F0F0F0F0F0F0F
    bits = (bits | bits << 2) & 0x3333333333333333
    return (bits | bits << 1) & 0x5555555555555555


def _gather(bits: i64) -> i64:
    bits &= 0x5555555555555555
    bits = (bits | bits >> 1) & 0x3333333333333333
    bits = (bits | bits >> 2) & 0x0F0F0F0F0F0F0F0F
    bits = (bits | bits >> 4) & 0x00FF00FF00FF00FF
    bits = (bits | bits >> 8) & 0x0000FFFF0000FFFF
    return (bits | bits >> 16) & 0xFFFFFFFF


def _interleave(column: i64, row: i64) -> i64:
    return _spread(column) << 1 | _spread(row)


def _cell(degrees: float, limit: float, level: i64) -> i64:
    """The column or row of an angle, on an axis from `-limit` to `limit`."""
    return int((degrees + limit) / (limit * 2) * float(i64(1) << level))


def _angle(share: float, limit: float) -> float:
    return share * (limit * 2) - limit


def _edge(cell: i64, limit: float, level: i64) -> float:
    """Where a column or row starts."""
    return _angle(float(cell) / float(i64(1) << level), limit)


def _middle(cell: i64, limit: float) -> float:
    share = float(cell) * _FINEST_SHARE
    return min((_angle(share, limit) + _angle(share + _FINEST_SHARE, limit)) * 0.5, limit)


def _beside(cell: i64, step: i64, level: i64) -> i64:
    return (cell + step) & ((i64(1) << level) - 1) if step else cell


def _code(longitude: float, latitude: float, max_latitude: float) -> i64:
    column = _cell(longitude, MAX_LONGITUDE, _FINEST)
    return _interleave(column, _cell(latitude, max_latitude, _FINEST))


def score_of(longitude: float, latitude: float) -> float:
    return float(_code(longitude, latitude, MAX_LATITUDE))


def position_of(score: float) -> tuple[float, float]:
    """The longitude and latitude that a score stands for. Any number decodes to some position."""
    return _position(int(score) if abs(score) < _TWO_TO_63 else 0)


def _position(bits: i64) -> tuple[float, float]:
    return _middle(_gather(bits >> 1), MAX_LONGITUDE), _middle(_gather(bits), MAX_LATITUDE)


def standard_geohash(score: float) -> bytes:
    """The standard geohash string, whose latitudes span pole to pole.

    A score has enough bits for ten of its 11 digits.
    """
    longitude, latitude = position_of(score)
    bits = _code(longitude, latitude, 90.0)
    out = BytesWriter()
    for shift in range(i64(47), 0, -5):
        out.append(u8(_BASE32[(bits >> shift) & 31]))
    return out.getvalue() + b"0"


def _meridian_distance(latitude: float, other: float) -> float:
    return _EARTH_RADIUS * abs(other * _DEGREE - latitude * _DEGREE)


def distance(longitude: float, latitude: float, to_longitude: float, to_latitude: float) -> float:
    """Metres along a great circle, by the haversine formula."""
    across = math.sin((to_longitude * _DEGREE - longitude * _DEGREE) / 2)
    if across == 0.0:
        return _meridian_distance(latitude, to_latitude)
    start = latitude * _DEGREE
    end = to_latitude * _DEGREE
    along = math.sin((end - start) / 2)
    haversine = along * along + math.cos(start) * math.cos(end) * across * across
    return 2.0 * _EARTH_RADIUS * _arcsine(math.sqrt(min(haversine, 1.0)))


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Area:
    """A circle, a box or a polygon around a place.

    A circle's half width and half height are its radius. A polygon's are those of a circle that
    reaches the corners of its bounding box.
    """

    def __init__(self) -> None:
        self.longitude = 0.0
        self.latitude = 0.0
        self.is_box = False
        self.half_width = 0.0
        self.half_height = 0.0
        self.unit = 1.0  # Metres in the unit of the half width and half height.
        self.polygon: Polygon | None = None

    def set_polygon(self, polygon: Polygon) -> None:
        self.polygon = polygon
        self.longitude, self.latitude = polygon.centre()
        self.half_width = self.half_height = max(
            [
                distance(self.longitude, self.latitude, longitude, latitude)
                for longitude in (polygon.west, polygon.east)
                for latitude in (polygon.south, polygon.north)
            ]
        )

    def metres_to(self, score: float) -> float:
        longitude, latitude = position_of(score)
        return distance(self.longitude, self.latitude, longitude, latitude)

    def holds(self, longitude: float, latitude: float) -> bool:
        if self.polygon is not None:
            return self.polygon.holds(longitude, latitude)
        reach = self.half_width * self.unit
        if not self.is_box:
            return distance(self.longitude, self.latitude, longitude, latitude) <= reach
        if _meridian_distance(latitude, self.latitude) > self.half_height * self.unit:
            return False
        return distance(longitude, latitude, self.longitude, latitude) <= reach

    def score_ranges(self) -> list[tuple[float, float]]:
        """Half-open ranges of scores that cover the area: its centre's cell and those around."""
        level = self._estimate_level()
        if level > 1 and not self._fits_nine_cells(level):
            level -= 1
        column = _cell(self.longitude, MAX_LONGITUDE, level)
        row = _cell(self.latitude, MAX_LATITUDE, level)
        needs_west = needs_south = needs_east = needs_north = True
        if level > 1:
            west, south, east, north = self._bounds()
            needs_west = _edge(column, MAX_LONGITUDE, level) >= west
            needs_south = _edge(row, MAX_LATITUDE, level) >= south
            needs_east = _edge(column + 1, MAX_LONGITUDE, level) <= east
            needs_north = _edge(row + 1, MAX_LATITUDE, level) <= north
        shift = 2 * (_FINEST - level)
        ranges: list[tuple[float, float]] = []
        previous: i64 = -1
        for across, up in _AROUND:
            if (across < 0 and not needs_west) or (across > 0 and not needs_east):
                continue
            if (up < 0 and not needs_south) or (up > 0 and not needs_north):
                continue
            code = _interleave(_beside(column, across, level), _beside(row, up, level))
            if code != previous:  # On the coarsest grid, opposite neighbours are the same cell.
                ranges.append((float(code << shift), float((code + 1) << shift)))
            previous = code
        return ranges

    def _estimate_level(self) -> i64:
        reach = self.half_width
        if self.is_box:
            reach = math.sqrt(reach * reach + self.half_height * self.half_height)
        reach *= self.unit
        if reach == 0.0:
            return _FINEST
        level: i64 = -1
        while reach < _HALF_EQUATOR:
            reach *= 2
            level += 1
        # Cells narrow towards the poles.
        if abs(self.latitude) > 66:
            level -= 2 if abs(self.latitude) > 80 else 1
        return min(max(level, i64(1)), i64(_FINEST))

    def _bounds(self) -> tuple[float, float, float, float]:
        """West, south, east and north, in degrees."""
        polygon = self.polygon
        if polygon is not None:
            return polygon.west, polygon.south, polygon.east, polygon.north
        rise = self.half_height * self.unit / _EARTH_RADIUS / _DEGREE
        poleward = self.latitude - rise if self.latitude < 0 else self.latitude + rise
        span = self.half_width * self.unit / _EARTH_RADIUS / math.cos(poleward * _DEGREE) / _DEGREE
        return (
            self.longitude - span,
            self.latitude - rise,
            self.longitude + span,
            self.latitude + rise,
        )

    def _fits_nine_cells(self, level: i64) -> bool:
        west, south, east, north = self._bounds()
        return _fits_three_cells(
            self.longitude, west, east, MAX_LONGITUDE, level
        ) and _fits_three_cells(self.latitude, south, north, MAX_LATITUDE, level)


def _fits_three_cells(centre: float, low: float, high: float, limit: float, level: i64) -> bool:
    cell = _cell(centre, limit, level)
    start = _edge(_beside(cell, -1, level), limit, level)
    end = _edge(_beside(cell, 1, level) + 1, limit, level)
    return start <= low and high <= end


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Sieve:
    """A faster `Area.holds`: it needs trigonometry only for positions near the area's edge."""

    def __init__(self, area: Area) -> None:
        self._area = area
        self._cosine = math.cos(area.latitude * _DEGREE)
        shortest = min(area.half_width, area.half_height) * area.unit - _ROUNDING_MARGIN
        self._sure_arc = max(shortest / _EARTH_RADIUS, 0.0) if area.polygon is None else 0.0
        self._south_west, self._north_east = _frame(area)

    def narrow(self, low: float, high: float) -> tuple[float, float]:
        """Narrow a half-open range of scores to the part that can be inside the area."""
        return max(low, float(self._south_west)), min(high, float(self._north_east) + 1.0)

    def passes(self, score: float) -> bool:
        """Whether a score is inside the area. It must be from one of `Area.score_ranges`."""
        bits: i64 = int(score)
        # Columns and rows can be compared while their bits are still interleaved.
        if not (self._is_framed(bits, _COLUMN_BITS) and self._is_framed(bits, _ROW_BITS)):
            return False
        area = self._area
        longitude, latitude = _position(bits)
        # This bounds the distance from above. A straight line on the map is no shorter than a great
        # circle, and along that line the cosine grows by no more than the change in latitude.
        rise = abs(latitude - area.latitude) * _DEGREE
        across = (longitude - area.longitude) * _DEGREE * (self._cosine + rise)
        if rise * rise + across * across < self._sure_arc * self._sure_arc:
            return True
        return area.holds(longitude, latitude)

    def _is_framed(self, bits: i64, axis: i64) -> bool:
        return self._south_west & axis <= bits & axis <= self._north_east & axis


def _frame(area: Area) -> tuple[i64, i64]:
    """The south-west and north-east corners of a box that surely holds the area."""
    polygon = area.polygon
    if polygon is not None:
        south_west = _code(polygon.west, polygon.south, MAX_LATITUDE)
        return south_west, _code(polygon.east, polygon.north, MAX_LATITUDE)
    rise = (area.half_height * area.unit + _ROUNDING_MARGIN) / _EARTH_RADIUS / _DEGREE
    poleward = abs(area.latitude) + rise
    if poleward >= MAX_LATITUDE:
        return 0, _COLUMN_BITS | _ROW_BITS
    south = _spread(_cell(area.latitude - rise, MAX_LATITUDE, _FINEST))
    north = _spread(_cell(area.latitude + rise, MAX_LATITUDE, _FINEST))
    reach = area.half_width * area.unit + _ROUNDING_MARGIN
    # The span is at most 2 asin(arc / 2), which up to an arc of 1 is below 1.05 arc.
    arc = reach / _EARTH_RADIUS / math.cos(poleward * _DEGREE)
    span = 1.05 * arc / _DEGREE
    if arc > 1.0 or abs(area.longitude) + span >= MAX_LONGITUDE:
        return south, _COLUMN_BITS | north
    west = _spread(_cell(area.longitude - span, MAX_LONGITUDE, _FINEST))
    east = _spread(_cell(area.longitude + span, MAX_LONGITUDE, _FINEST))
    return west << 1 | south, east << 1 | north
