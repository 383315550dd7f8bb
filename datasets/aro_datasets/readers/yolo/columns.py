"""What the values of YOLO rows mean where there are more than a box's four. Rows come without their class."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations

from aro_datasets.readers.checks import MAX_OVERSHOOT
from aro_datasets.readers.geometry import angle_unit, around_points, from_centre

_Row = list[float]
_Point = tuple[float, float]
_BOX = slice(4)
_MOST_CORNERS_COMPARED = 40


@dataclass(frozen=True)
class Columns:
    """Which values of a row make its box, and what to tell the user of that."""

    taken: slice = field(default_factory=lambda: slice(None))
    """Four values are a box, and more are a polygon."""
    note: str = ""
    angle_unit: float = 0
    """In degrees, if the fifth value is an angle."""


def six_columns(rows: list[_Row]) -> Columns:
    """Decides what the extra value of rows with five is: a track id, a confidence or an angle."""
    last = [row[4] for row in rows]
    if all(value.is_integer() for value in last):
        return Columns(_BOX, "rows with a sixth column, taken as a track id and not as an angle")
    if all(row[0].is_integer() for row in rows):
        return Columns(slice(1, 5), "rows with a track id after the class, which is passed over")
    if all(0 <= value <= 1 for value in last):
        return Columns(_BOX, "rows with a sixth column, taken as a confidence and not as an angle")
    name, unit = angle_unit(last)
    return Columns(_BOX, f"rows with a sixth column, taken as the box's angle in {name}", unit)


def long_rows(rows: list[_Row]) -> Columns:
    """Decides whether longer rows are boxes with keypoints, or polygons.

    Keypoints lie in their box, which lies in the image. A polygon's corners follow each other round it.
    """

    def share(test: Callable[[_Row], bool]) -> float:
        return sum(map(test, rows)) / max(len(rows), 1)

    keypoints = Columns(_BOX, "rows with keypoints, of which only the box is taken")
    if share(lambda row: len(row) == 6 and 0 <= row[4] <= 1 <= row[5] and row[5].is_integer()) == 1:
        return Columns(_BOX, "rows with a confidence and a track id, which are passed over")
    fitting, alike = share(_has_keypoints), len(set(map(len, rows))) == 1
    if share(_has_visibilities) == 1 and (
        fitting >= 0.5 or share(lambda row: len(row) % 2 == 1 or 2 in row[6::3])
    ):
        return keypoints
    if fitting >= 0.5 and share(_is_parallelogram) < 1:
        outlined = share(_is_outline)
        if (alike and outlined < min(fitting, 0.6)) or (fitting >= 0.9 and outlined < 0.2):
            return keypoints
        if alike and (fitting >= 0.9 or outlined < 0.6) and len(rows[0]) % 2 == 0:
            return Columns(note="rows read as polygons; if they are keypoints, add `kpt_shape` to a data.yaml")
    if share(lambda row: len(row) % 2 == 1) == 1:
        return Columns(slice(-1), "polygons followed by a track id or confidence, which is passed over")
    return Columns()


def _has_visibilities(row: _Row) -> bool:
    return len(row) % 3 == 1 and set(row[6::3]) <= {0, 1, 2}


def _has_keypoints(row: _Row) -> bool:
    """Whether a box is followed by points in it, of two or three values each, and perhaps one more value."""
    x, y, width, height = row[:4]
    if not all(-0.05 <= edge <= 1.05 for edge in from_centre(x, y, width, height)):
        return False
    for size in (2, 3):
        count, left_over = divmod(len(row) - 4, size)
        points = [row[start : start + size] for start in range(4, 4 + count * size, size)]
        shown = [point for point in points if max(point[:2]) > 0 and point[2:] != [0]]
        inside = sum(abs(point[0] - x) <= 0.6 * width and abs(point[1] - y) <= 0.6 * height for point in shown)
        if left_over < 2 and inside >= 0.8 * len(shown):
            return True
    return False


def _is_parallelogram(row: _Row) -> bool:
    """Whether four points form one, as a rotated box does in fractions of any image."""
    return len(row) in (8, 9) and all(abs(row[i] + row[i + 4] - row[i + 2] - row[i + 6]) < 2e-3 for i in (0, 1))


def _is_outline(row: _Row) -> bool:
    """Whether the row can be a polygon.

    Read as a corner, a box's size is often far from the other points, and lines between keypoints cross.
    """
    values = row[: len(row) // 2 * 2]
    if max(values) > 1 + MAX_OVERSHOOT:
        return False
    left, top, right, bottom = around_points(values[:2] + values[4:])
    if max(left - row[2], row[2] - right, top - row[3], row[3] - bottom) > math.hypot(right - left, bottom - top):
        return False
    points = list(zip(values[::2], values[1::2], strict=True))
    sides = list(zip(points, points[1:] + points[:1], strict=True))[:_MOST_CORNERS_COMPARED]
    return not any(_separates(one, other) and _separates(other, one) for one, other in combinations(sides, 2))


def _separates(line: tuple[_Point, _Point], ends: tuple[_Point, _Point]) -> bool:
    (x1, y1), (x2, y2) = line
    first, second = ((x2 - x1) * (y - y1) - (y2 - y1) * (x - x1) for x, y in ends)
    return first * second < 0
