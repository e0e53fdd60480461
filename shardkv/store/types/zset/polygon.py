"""A polygon on the map: its edges are straight lines in longitude and latitude, as in Valkey."""

import math
from typing import final

from librt.vecs import vec
from mypy_extensions import i64


@final
class Polygon:
    def __init__(self, vertices: list[tuple[float, float]]) -> None:
        longitudes = [vertex[0] for vertex in vertices]
        latitudes = [vertex[1] for vertex in vertices]
        self.west = min(longitudes)
        self.south = min(latitudes)
        self.east = max(longitudes)
        self.north = max(latitudes)
        self._longitudes = vec[float](longitudes)
        self._latitudes = vec[float](latitudes)

    def centre(self) -> tuple[float, float]:
        """The place above the mean of the vertices, taken as points in space."""
        count: i64 = len(self._longitudes)
        x = y = z = 0.0
        for at in range(count):
            longitude = math.radians(self._longitudes[at])
            latitude = math.radians(self._latitudes[at])
            x += math.cos(latitude) * math.cos(longitude)
            y += math.cos(latitude) * math.sin(longitude)
            z += math.sin(latitude)
        return math.degrees(math.atan2(y, x)), math.degrees(math.atan2(z, math.sqrt(x * x + y * y)))

    def holds(self, longitude: float, latitude: float) -> bool:
        """A place is inside if a line due east from it crosses an odd number of edges."""
        xs = self._longitudes
        ys = self._latitudes
        is_inside = False
        previous: i64 = len(xs) - 1
        for at in range(i64(len(xs))):
            if (ys[at] > latitude) != (ys[previous] > latitude):
                shift = (xs[previous] - xs[at]) * (latitude - ys[at]) / (ys[previous] - ys[at])
                if longitude < xs[at] + shift:
                    is_inside = not is_inside
            previous = at
        return is_inside
