"""The upright box around a rotated box or an outline."""

import math
from collections.abc import Iterable, Sequence

Corners = tuple[float, float, float, float]
ROTATED = "rotated boxes, replaced by the upright box around each"


def around_points(values: Sequence[float]) -> Corners:
    """Returns the box around points, whose x and y come in turn."""
    xs, ys = values[::2], values[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def from_centre(x: float, y: float, width: float, height: float) -> Corners:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def around_rotated(corners: Corners, degrees: float) -> Corners:
    """Returns the box around one that is turned about its centre. Either direction gives the same result."""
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
    """Guesses the unit of a dataset's angles. Returns its name, and its size in degrees."""
    return ("radians", 180 / math.pi) if all(abs(angle) < 6.3 for angle in angles) else ("degrees", 1.0)
