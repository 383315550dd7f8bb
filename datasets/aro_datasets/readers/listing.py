"""What readers return."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from aro_datasets.checks import RawBox
from aro_datasets.errors import AroError

ReadBoxes = Callable[[int, int], Iterable[RawBox]]
"""Takes the image's width and height, which only decoding tells for certain."""


@dataclass(frozen=True, slots=True)
class Entry:
    image: Path
    read_boxes: ReadBoxes


@dataclass(frozen=True)
class Listing:
    format: str
    classes: list[str]
    splits: dict[str, list[Entry]]
    category_ids: list[int] = field(default_factory=list)


def refuse_other_size(where: str, stated: tuple[float | None, float | None], width: int, height: int) -> None:
    """A size that is left out, or zero, says nothing."""
    if all(stated) and stated != (width, height):
        raise AroError(
            f"{where}: labelled at {stated[0]:g}x{stated[1]:g}, but the image is {width}x{height}. "
            "It was resized or rotated after labelling, or the stated size is wrong."
        )
