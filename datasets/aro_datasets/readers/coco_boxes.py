"""The ways in which COCO files give a box: upright, with an angle, or only by an outline."""

import math
from typing import Any, NamedTuple

from aro_datasets.readers.geometry import Corners, angle_unit, around_points, around_rotated, from_centre

_Size = tuple[float | None, float | None]


class FiveNumbers(NamedTuple):
    """How to read a box of five numbers.

    Detectron2 writes the centre and degrees, and NVIDIA's ODTK the corner before turning and radians.
    """

    centred: bool
    unit_name: str
    unit: float

    def __str__(self) -> str:
        return f"{'centre' if self.centred else 'top left corner'}, size and angle in {self.unit_name}"


def five_number_form(boxes: list[tuple[tuple[float, ...], _Size]], detectron2: bool) -> FiveNumbers:
    """Chooses the usual form for the angles' unit, unless the other keeps far more boxes inside their images."""
    if detectron2:
        return FiveNumbers(True, "degrees", 1)
    name, unit = angle_unit(bbox[4] for bbox, _ in boxes)
    usual, other = FiveNumbers(name == "degrees", name, unit), FiveNumbers(name != "degrees", name, unit)

    def outside(form: FiveNumbers) -> int:
        return sum(_is_outside(box_corners(bbox, 0, form), size) for bbox, size in boxes)

    return other if 2 * outside(other) < outside(usual) else usual


def box_corners(bbox: tuple[float, ...], degrees: float, form: FiveNumbers) -> Corners:
    if len(bbox) == 8:
        return around_points(bbox)
    x, y, width, height, *angle = bbox
    corners = from_centre(x, y, width, height) if angle and form.centred else (x, y, x + width, y + height)
    return around_rotated(corners, angle[0] * form.unit if angle else degrees)


def without_outline(entries: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object with lower-case keys, and drops its outline.

    Outlines are most of a large file. Only a missing or rotated box needs one, and is computed from it here.
    """
    item = {key.lower(): value for key, value in entries}
    outline, bbox = item.pop("segmentation", None), item.get("bbox")
    if "attributes" in item or "rotation" in item:
        item["rotation"] = _rotation(item)
    five = isinstance(bbox, list) and len(bbox) == 5
    if (five or not bbox or item.get("rotation")) and outline and isinstance(outline, list):
        points = [value for part in outline for value in (part if isinstance(part, list) else [part])]
        numeric = len(points) > 1 and all(isinstance(value, int | float) for value in points)
        # An upright rectangle only repeats the box as it was before turning.
        if numeric and (five or not bbox or len(set(points[::2])) > 2 or len(set(points[1::2])) > 2):
            left, top, right, bottom = around_points(points)
            item |= {"bbox": [left, top, right - left, bottom - top], "rotation": 0}
    return item


def _rotation(item: dict[str, Any]) -> float:
    """Returns an annotation's angle in degrees. CVAT keeps it among the attributes."""
    attributes = item.get("attributes")
    stated = attributes.get("rotation") if isinstance(attributes, dict) else None
    try:
        return float(stated or item.get("rotation") or 0)
    except (TypeError, ValueError):  # An attribute of the user's own.
        return 0


def _is_outside(corners: Corners, size: _Size) -> bool:
    left, top, right, bottom = corners
    return min(left, top) < -1 or right > (size[0] or math.inf) + 1 or bottom > (size[1] or math.inf) + 1
