"""What readers return."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from aro_datasets.errors import AroError
from aro_datasets.readers.checks import Findings, RawBox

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
    labelled: bool = True
    """False if no image has a label file."""


def check_size(
    where: str, stated: tuple[float | None, float | None], width: int, height: int, findings: Findings
) -> None:
    """A size that is left out, or zero, says nothing."""
    across, down = stated
    if not (across and down) or stated == (width, height):
        return
    sizes = f"{where}: labelled at {across:g}x{down:g}, but the image is {width}x{height}"
    if not (abs(across - width) <= 1 and abs(down - height) <= 1):
        raise AroError(f"{sizes}. It was resized or rotated after labelling, or the stated size is wrong.")
    findings.note("stated sizes that are a pixel off, taken as rounding", sizes)
