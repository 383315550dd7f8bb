"""YOLO label files: a row for each object, in fractions of the image."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from aro_datasets.errors import AroError
from aro_datasets.readers.checks import MAX_OVERSHOOT, Findings, RawBox
from aro_datasets.readers.geometry import Corners, around_points, around_rotated, from_centre
from aro_datasets.readers.yolo.columns import Columns, long_rows, six_columns
from aro_datasets.text import read_lines

MAX_CLASSES = 100_000
_LONG = range(6, 1 << 30)
_SAMPLED_ROWS, _ROWS_OF_A_FILE, _STRIDE = 400, 20, 97


class LabelFiles:
    """A dataset's label files. What further columns mean is decided once, for all of them."""

    def __init__(self, files: list[Path], class_count: int, keypoints: bool, findings: Findings) -> None:
        self._files, self._class_count, self._keypoints, self._findings = files, class_count, keypoints, findings

    def boxes(self, path: Path | None, width: int, height: int) -> Iterator[RawBox]:
        for number, fields in _rows(path) if path else []:
            where = f"{path}:{number}"
            try:
                label, values = self._numbers(fields[:5] if self._keypoints else fields)
                corners = self._corners(values, where, width, height)
            except ValueError as error:
                self._findings.errors.append(f"{where}: {error}.")
            else:
                yield RawBox(where, label, corners)

    def _numbers(self, fields: list[str]) -> tuple[int, list[float]]:
        try:
            label, *values = map(float, fields)
        except ValueError:
            raise ValueError(
                f"expected the numbers `class x y width height`, found {' '.join(fields)[:60]!r}"
            ) from None
        if not (label.is_integer() and 0 <= label < self._class_count):
            count = self._class_count
            raise ValueError(f"class {fields[0]} is not one of the {count} named (0 to {count - 1})")
        return int(label), values

    def _corners(self, values: list[float], where: str, width: int, height: int) -> Corners:
        columns = Columns() if len(values) <= 4 else self._six if len(values) == 5 else self._long
        taken = values[columns.taken]
        if len(taken) < 4 or len(taken) % 2:
            raise ValueError(f"expected `class x y width height` or a polygon, found {len(values) + 1} values")
        if not all(abs(value) <= 1 + MAX_OVERSHOOT for value in taken):
            raise ValueError("coordinates must be fractions of the image from 0 to 1, not pixels")
        if columns.note:
            self._findings.note(columns.note, where)
        left, top, right, bottom = from_centre(*taken) if len(taken) == 4 else around_points(taken)
        corners = left * width, top * height, right * width, bottom * height
        return around_rotated(corners, values[4] * columns.angle_unit) if columns.angle_unit else corners

    @cached_property
    def _six(self) -> Columns:
        if self._sample(_LONG) and self._long.taken == slice(None):
            return Columns()  # Among plain polygons, it is one that was cut short.
        return six_columns(self._sample(range(5, 6)))

    @cached_property
    def _long(self) -> Columns:
        columns = long_rows(self._sample(_LONG))
        if columns.taken == slice(-1) and self._sample(range(4, 5)):
            return Columns()  # Among plain boxes, it is two that lack a line break.
        return columns

    def _sample(self, lengths: range) -> list[list[float]]:
        """Gathers rows with so many values after the class, from all over the dataset."""
        files = (file for start in range(_STRIDE) for file in self._files[start::_STRIDE])
        rows = (
            row
            for file in files
            for row in islice((row[1:] for row in numeric_rows(file) if len(row) - 1 in lengths), _ROWS_OF_A_FILE)
        )
        return list(islice(rows, _SAMPLED_ROWS))


def numeric_rows(path: Path) -> Iterator[list[float]]:
    """Yields the rows that are all numbers. The others are reported when the boxes are read."""
    with suppress(AroError, OSError):
        for _, fields in _rows(path):
            with suppress(ValueError):
                yield list(map(float, fields))


def count_classes(files: list[Path]) -> int:
    labels = {row[0] for file in files for row in numeric_rows(file)}
    return 1 + int(max((label for label in labels if 0 <= label < MAX_CLASSES), default=0))


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    for number, line in read_lines(path):
        if fields := _fields(line.partition("#")[0]):
            yield number, fields


def _fields(line: str) -> list[str]:
    fields = re.findall(r'[^\s;"]+', line)
    # Where the row is already split without them, commas can only be decimal marks.
    if len(fields) >= 5 and all(field == field.strip(",") for field in fields):
        return [field.replace(",", ".") for field in fields]
    return re.findall(r'[^\s;",]+', line)
