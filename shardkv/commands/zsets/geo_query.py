"""The arguments of GEOSEARCH and the GEORADIUS family."""

from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from shardkv.commands.zsets.geo import parse_position, parse_unit
from shardkv.protocol.compare import upper_case
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import parse_float, parse_int
from shardkv.store.types.zset.geohash import Area, position_of
from shardkv.store.types.zset.polygon import Polygon
from shardkv.store.types.zset.zset import SortedSet

# Which options a command takes, besides those that all do.
AREA_OPTIONS: Final = 1  # FROMMEMBER, FROMLONLAT, BYRADIUS, BYBOX, BYPOLYGON
STORE_KEY: Final = 2  # STORE key, STOREDIST key
STOREDIST_FLAG: Final = 4


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class GeoQuery:
    def __init__(self, places: SortedSet) -> None:
        self.places = places
        self.area = Area()
        self.ascending = False
        self.descending = False
        self.count = 0  # 0 means no limit.
        self.any = False
        self.with_distance = False
        self.with_hash = False
        self.with_position = False
        self.destination: bytes | None = None
        self.stores_distance = False
        self._centre_option = b""
        self._shape_option = b""

    def extras(self) -> i64:
        """How many items follow each member in the reply."""
        return int(self.with_distance) + int(self.with_hash) + int(self.with_position)

    def centre_on_position(self, longitude: bytes, latitude: bytes) -> None:
        self.area.longitude, self.area.latitude = parse_position(longitude, latitude)

    def centre_on_member(self, member: bytes) -> None:
        score = self.places.score(member)
        if score is not None:
            self.area.longitude, self.area.latitude = position_of(score)
        elif self.places.size():
            raise ReplyError(b"ERR could not decode requested zset member")

    def set_radius(self, length: bytes, unit: bytes) -> None:
        radius = parse_float(length, b"ERR need numeric radius")
        if radius < 0:
            raise ReplyError(b"ERR radius cannot be negative")
        self.area.half_width = self.area.half_height = radius
        self.area.unit = parse_unit(unit)

    def parse_options(self, name: bytes, args: list[bytes], at: i64, accepted: i64) -> None:
        """Read the arguments from `at` on. `name` is the command's, for errors."""
        while at < len(args):
            at += 1 + self._parse_option(args, at, accepted)
        if self.destination is not None and self.extras():
            culprit = b"STORE option in GEORADIUS" if accepted & STORE_KEY else b"GEOSEARCHSTORE"
            raise ReplyError(
                b"ERR %b is not compatible with WITHDIST, WITHHASH and WITHCOORD options" % culprit
            )
        if accepted & AREA_OPTIONS and not self._centre_option:
            raise ReplyError(
                b"ERR exactly one of FROMMEMBER or FROMLONLAT can be specified for " + name
            )
        if accepted & AREA_OPTIONS and not self._shape_option:
            raise ReplyError(b"ERR exactly one of BYRADIUS and BYBOX can be specified for " + name)
        if self.any and not self.count:
            raise ReplyError(b"ERR the ANY argument requires COUNT argument")
        if self.count and not self.any and not self.descending:
            self.ascending = True

    def _parse_option(self, args: list[bytes], at: i64, accepted: i64) -> i64:
        """Returns how many values the option has."""
        option = upper_case(args[at])
        has_value = at + 1 < len(args)
        if option == b"WITHDIST":
            self.with_distance = True
        elif option == b"WITHHASH":
            self.with_hash = True
        elif option == b"WITHCOORD":
            self.with_position = True
        elif option == b"ANY":
            self.any = True
        elif option in (b"ASC", b"DESC"):
            self.ascending = option == b"ASC"
            self.descending = not self.ascending
        elif option == b"STOREDIST" and accepted & STOREDIST_FLAG:
            self.stores_distance = True
        elif option in (b"STORE", b"STOREDIST") and accepted & STORE_KEY and has_value:
            self.destination = args[at + 1]
            self.stores_distance = option == b"STOREDIST"
            return 1
        elif option == b"COUNT" and has_value:
            self.count = parse_int(args[at + 1])
            if self.count <= 0:
                raise ReplyError(b"ERR COUNT must be > 0")
            return 1
        elif option == b"BYPOLYGON" and accepted & AREA_OPTIONS and at + 2 < len(args):
            return self._parse_polygon(args, at + 1)
        elif accepted & AREA_OPTIONS:
            return self._parse_area_option(option, args[at + 1 : at + 4])
        else:
            raise ReplyError(SYNTAX)
        return 0

    def _parse_area_option(self, option: bytes, values: list[bytes]) -> i64:
        """An option may be repeated, but not be mixed with its alternative."""
        may_centre = len(self._centre_option) == 0 or self._centre_option == option
        may_shape = len(self._shape_option) == 0 or self._shape_option == option
        if option == b"FROMMEMBER" and may_centre and len(values) >= 1:
            self._centre_option = option
            self.centre_on_member(values[0])
            return 1
        if option == b"FROMLONLAT" and may_centre and len(values) >= 2:
            self._centre_option = option
            self.centre_on_position(values[0], values[1])
            return 2
        if option == b"BYRADIUS" and may_shape and len(values) >= 2:
            self._shape_option = option
            self.set_radius(values[0], values[1])
            return 2
        if option == b"BYBOX" and may_shape and len(values) >= 3:
            self._shape_option = option
            self._set_box(values[0], values[1], values[2])
            return 3
        raise ReplyError(SYNTAX)

    def _parse_polygon(self, args: list[bytes], at: i64) -> i64:
        """A polygon gives both the shape and the centre. `at` is the position of its count."""
        if self.area.polygon is None and (self._centre_option or self._shape_option):
            raise ReplyError(SYNTAX)
        count = parse_int(args[at], b"ERR invalid number of vertices")
        end = int(at) + 1 + 2 * count
        if count < 3 or end > len(args):
            raise ReplyError(b"ERR GEOSEARCH BYPOLYGON must have at least 3 vertices")
        vertices = [parse_position(args[n], args[n + 1]) for n in range(int(at) + 1, end, 2)]
        self.area.set_polygon(Polygon(vertices))
        self._centre_option = self._shape_option = b"BYPOLYGON"
        return end - at

    def _set_box(self, width_text: bytes, height_text: bytes, unit: bytes) -> None:
        width = parse_float(width_text, b"ERR need numeric width")
        height = parse_float(height_text, b"ERR need numeric height")
        if width < 0 or height < 0:
            raise ReplyError(b"ERR height or width cannot be negative")
        self.area.is_box = True
        self.area.half_width = width / 2
        self.area.half_height = height / 2
        self.area.unit = parse_unit(unit)
