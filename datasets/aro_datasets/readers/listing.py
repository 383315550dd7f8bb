"""What a reader must do, and what it returns."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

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
    """A dataset's classes and images, before any image has been opened."""

    format: str
    classes: list[str]
    splits: dict[str, list[Entry]]
    category_ids: list[int] = field(default_factory=list)
    labelled: bool = True
    """False if no image has a label file."""
    numbers_classes: bool = True
    """False if the format gives its classes no order, so that they are sorted by name."""


class Reader(Protocol):
    """Reads one dataset format. A subclass needs only `recognises` and `read`."""

    suffixes: Collection[str] = ()
    """Of the files that mark a dataset's top folder, when it is found by `is_label_file`."""
    recognises_class_lists: bool = False
    """Whether a list of classes is enough for `recognises`. Labelling tools leave one beside any format."""

    @abstractmethod
    def recognises(self, source: Path) -> bool:
        """Whether this file or folder is the top of a dataset in the format. It is asked of many folders."""

    @abstractmethod
    def read(self, source: Path, findings: Findings) -> Listing:
        """Lists the images and their labels. Faults in single files go to `findings`; others raise AroError."""

    def has_labels(self, source: Path) -> bool:
        """Whether a place that it recognises has labels. Asked only if another reader recognises it too."""
        return True

    def is_label_file(self, path: Path) -> bool:
        """Whether a file that is named as an image holds its labels. Asked if no reader recognises any folder."""
        return False


def check_size(
    where: str, stated: tuple[float | None, float | None], width: int, height: int, findings: Findings
) -> None:
    """Raises unless a label file's stated size is the image's, to a pixel. A missing or zero size passes."""
    across, down = stated
    if not (across and down) or stated == (width, height):
        return
    sizes = f"{where}: labelled at {across:g}x{down:g}, but the image is {width}x{height}"
    if not (abs(across - width) <= 1 and abs(down - height) <= 1):
        raise AroError(f"{sizes}. It was resized or rotated after labelling, or the stated size is wrong.")
    findings.note("stated sizes that are a pixel off, taken as rounding", sizes)
