"""The checks that every format's boxes pass, and the tally of what they found."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from aro_datasets.schema import Annotation, Note
from aro_datasets.text import as_unicode

MAX_OVERSHOOT = 0.5
"""In image sizes. Further out is no rounding slip but a box in the wrong units."""


class Findings:
    """Collects everything that is wrong, so that one pass reports all of it."""

    def __init__(self) -> None:
        self.errors: list[str] = []
        self._places: dict[str, list[str]] = defaultdict(list)

    def note(self, what: str, where: object) -> None:
        """Counts one case of something that was corrected or assumed."""
        self._places[what].append(str(where))

    def clear(self) -> None:
        self.errors.clear()
        self._places.clear()

    def notes(self) -> list[Note]:
        return [
            Note(as_unicode(what), len(places), list(map(as_unicode, places[:3])))
            for what, places in self._places.items()
        ]


class RawBox(NamedTuple):
    """A box as its file gives it, converted to pixels."""

    where: str
    label: int
    corners: tuple[float, float, float, float]
    crowd: bool = False


def clean_boxes(raw: Iterable[RawBox], width: int, height: int, findings: Findings) -> Annotation:
    """Clips boxes to the image, and drops empty and repeated ones. Those that make no sense become errors."""
    kept: dict[tuple[int, tuple[float, ...]], bool] = {}
    sizes = (width, height, width, height)
    for where, label, corners, crowd in raw:
        if not all(map(math.isfinite, corners)):
            findings.errors.append(f"{where}: a coordinate is not a finite number.")
            continue
        clipped = tuple(min(max(value, 0.0), size) for value, size in zip(corners, sizes, strict=True))
        overshoot = max(abs(a - b) / size for a, b, size in zip(corners, clipped, sizes, strict=True))
        if overshoot > MAX_OVERSHOOT:
            findings.errors.append(f"{where}: the box lies far outside its {width}x{height} image.")
        elif corners[2] < corners[0] or corners[3] < corners[1]:
            findings.errors.append(f"{where}: the box has a negative width or height.")
        elif clipped[2] <= clipped[0] or clipped[3] <= clipped[1]:
            findings.note("zero-size boxes dropped", where)
        elif (label, clipped) in kept:
            findings.note("repeated boxes dropped", where)
        else:
            if overshoot > 1e-4:  # Less is the rounding of a box that touches the edge.
                findings.note("boxes clipped to the image", where)
            kept[label, clipped] = crowd
    return Annotation(
        width,
        height,
        boxes=np.array([corners for _, corners in kept], np.float32).reshape(-1, 4),
        labels=np.array([label for label, _ in kept], np.int32),
        crowd=np.array(list(kept.values()), np.bool_),
    )
