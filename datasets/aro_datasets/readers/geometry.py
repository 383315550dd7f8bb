"""The upright box around a rotated box or an outline."""

import math
from collections.abc import Iterable, Sequence

Corners = tuple[float, float, float, float]
ROTATED = "rotated boxes, replaced by the upright box around each"


def around_points(values: Sequence[float]) -> Corners:
    """`values` are x and y in turn."""
    xs, ys = values[::2], values[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def from_centre(x: float, y: float, width: float, height: float) -> Corners:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def around_rotated(corners: Corners, degrees: float) -> Corners:
    """For a box that is turned about its centre. Either direction gives the same result."""
    left, top, right, bottom = corners
    width, height = right - left, bottom - top
    if not math.isfinite(degrees):
        return math.nan, math.nan, math.nan, math.nan
    if not degrees % 180 or width < 0 or height < 0:  # The checks must still see a negative size.
        return corners
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    return from_centre(
        (left + right) / 2, (top + bottom) / 2, width * cos + height * sin, width * sin + height * cos
    )


def angle_unit(angles: Iterable[float]) -> tuple[str, float]:
    """The name of the unit that a dataset's angles are in, and its size in degrees."""
    return ("radians", 180 / math.pi) if all(abs(angle) < 6.3 for angle in angles) else ("degrees", 1.0)
