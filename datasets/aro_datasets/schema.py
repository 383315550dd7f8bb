"""What every dataset looks like, whatever it was read from."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from aro_datasets.errors import AroError, listed

SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
"""Our name for each split, and the names that datasets use."""


@dataclass(frozen=True, slots=True)
class Annotation:
    """The labels of one image, in pixels of the image as displayed (after EXIF rotation)."""

    width: int
    height: int
    boxes: NDArray[np.float32]
    """A row of left, top, right, bottom for each object."""
    labels: NDArray[np.int32]
    crowd: NDArray[np.bool_]
    """Not trained on; a detection there counts neither as right nor as wrong."""

    @property
    def trained_labels(self) -> NDArray[np.int32]:
        """The labels of the boxes that are not crowds."""
        return self.labels[~self.crowd]

    @property
    def relative_boxes(self) -> NDArray[np.float64]:
        """The boxes that are not crowds, in fractions of the image."""
        return np.asarray(self.boxes[~self.crowd] / ([self.width, self.height] * 2))


@dataclass(frozen=True, slots=True)
class Sample:
    name: str
    image: bytes
    """The user's file, unchanged."""
    annotation: Annotation


class SplitCounts(msgspec.Struct, frozen=True):
    images: int
    boxes: int
    backgrounds: int
    boxes_per_class: list[int]


class Note(msgspec.Struct, frozen=True):
    """Something that was corrected or assumed while reading."""

    what: str
    count: int
    examples: list[str]


class Splitting(msgspec.Struct, frozen=True):
    """How a dataset is divided, beyond its own splits."""

    group: str | None = None
    """A regular expression. Images whose names give the same match stay on one side."""
    resplit: bool = False
    """Carve new splits from all the images."""

    def __post_init__(self) -> None:
        try:
            re.compile(self.group or "")
        except re.error as error:
            raise AroError(f"--group is not a regular expression: {error}.") from error


class TrainedOn(msgspec.Struct, frozen=True):
    """Enough to know a dataset again, and to divide it as before."""

    fingerprint: str
    splitting: Splitting


class Summary(msgspec.Struct, frozen=True):
    """All that is known of a dataset without reading its images."""

    format: str
    classes: list[str]
    splits: dict[str, SplitCounts]
    fingerprint: str
    """A hash of the images and labels in order: the same for a dataset and its shards, wherever they lie."""
    notes: list[Note]
    errors: list[str]
    category_ids: list[int] = []
    """Each class's id in the COCO file that it came from."""
    sample_range: tuple[float, float] | None = None
    """The sample values that become black and white, in images that are not 8-bit."""
    leaks: list[str] = []
    """A sentence for each split that has images related to those of an earlier one."""
    splitting: Splitting = Splitting()

    @property
    def image_count(self) -> int:
        return sum(split.images for split in self.splits.values())


class Dataset(ABC):
    """Labelled images in splits."""

    location: str
    summary: Summary

    @abstractmethod
    def _samples(self, split: str) -> Iterator[Sample]: ...

    def samples(self, split: str) -> Iterator[Sample]:
        """Yields a split's images in order. Raises if the dataset has errors, or no such split."""
        self.refuse_errors()
        if split not in self.summary.splits:
            raise AroError(f"{self.location} has no {split} split. It has: {', '.join(self.summary.splits)}.")
        return self._samples(split)

    def as_stored(self, fingerprint: str) -> "Dataset":
        """Returns it with the splits of the run or training that stored `fingerprint`, if these are its images."""
        return self

    def for_scoring(self, split: str | None, trained_on: TrainedOn | None) -> "Dataset":
        """Returns it as `aro eval` reads it: no split is required, and one without splits is the split `all`."""
        return self

    def refuse_errors(self, shown: int = 20) -> None:
        errors = self.summary.errors
        if errors:
            lines = errors[:shown]
            if len(errors) > shown:
                lines.append(f"and {len(errors) - shown} more, which `aro data inspect` lists")
            raise AroError(listed(f"{self.location} cannot be used until this is fixed:", lines))


class NoData(Dataset):
    """The empty dataset of a training function that brings its own data."""

    location = "The search"
    summary = Summary("none", [], {}, "none", [], [])

    def _samples(self, split: str) -> Iterator[Sample]:
        return iter(())
