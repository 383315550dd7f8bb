"""YOLO label files: a row for each object, in fractions of the image."""

import re
from collections.abc import Iterator
from pathlib import Path

from aro_datasets.checks import MAX_OVERSHOOT, Findings, RawBox
from aro_datasets.text import read_lines


def read_labels(
    path: Path | None, class_count: int, keypoints: bool, findings: Findings, width: int, height: int
) -> Iterator[RawBox]:
    for number, line in read_lines(path) if path else []:
        if line.startswith("#") or not (fields := _fields(line)):
            continue
        where = f"{path}:{number}"
        try:
            label, (left, top, right, bottom) = _parse_row(fields[:5] if keypoints else fields, class_count)
        except ValueError as error:
            findings.errors.append(f"{where}: {error}.")
        else:
            yield RawBox(where, label, (left * width, top * height, right * width, bottom * height))


def _fields(line: str) -> list[str]:
    fields = re.findall(r'[^\s;"]+', line)
    # Where the row is already split without them, commas can only be decimal marks.
    if len(fields) >= 5 and all(field == field.strip(",") for field in fields):
        return [field.replace(",", ".") for field in fields]
    return re.findall(r'[^\s;",]+', line)


def _parse_row(fields: list[str], class_count: int) -> tuple[int, tuple[float, float, float, float]]:
    try:
        label, *values = map(float, fields)
    except ValueError:
        raise ValueError(
            f"expected the numbers `class x y width height`, found {' '.join(fields)[:60]!r}"
        ) from None
    if len(values) != 4 and (len(values) < 6 or len(values) % 2):
        raise ValueError(f"expected `class x y width height` or a polygon, found {len(fields)} values")
    if not (label.is_integer() and 0 <= label < class_count):
        raise ValueError(f"class {fields[0]} is not one of the {class_count} named (0 to {class_count - 1})")
    if not all(abs(value) <= 1 + MAX_OVERSHOOT for value in values):
        raise ValueError("coordinates must be fractions of the image from 0 to 1, not pixels")
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return int(label), (min(xs), min(ys), max(xs), max(ys))
    x, y, width, height = values
    return int(label), (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
