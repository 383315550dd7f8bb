"""A dataset as its user has it: read in place, checked and counted, never changed."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from aro_datasets.dataset.checked_images import CheckedImage, check_images, sample_range
from aro_datasets.dataset.splits import Places, Splitter
from aro_datasets.errors import AroError
from aro_datasets.host.machine import cores
from aro_datasets.images import in_parallel
from aro_datasets.readers.checks import Findings
from aro_datasets.readers.discovery import list_dataset
from aro_datasets.schema import SPLIT_NAMES, Dataset, Sample, SplitCounts, Splitting, Summary, TrainedOn
from aro_datasets.text import as_unicode

_READ_TOGETHER = 8

Progress = Callable[[int, int], None]
"""Takes the images just done, and the total."""


class Source:
    """The checked images of a folder or file, from which datasets with different splits can be made."""

    def __init__(self, path: Path, progress: Progress) -> None:
        path = path.expanduser().absolute()
        self.location, self.findings = str(path), Findings()
        listing = list_dataset(path, self.findings)
        self.format, self.classes, self.category_ids = listing.format, listing.classes, listing.category_ids
        total = sum(map(len, listing.splits.values()))
        splits = {
            split: list(check_images(entries, self.findings, lambda: progress(1, total)))
            for split, entries in listing.splits.items()
        }
        self.splitter = Splitter(splits, path if path.is_dir() else path.parent)
        self.sample_range = sample_range(self.splitter.images, self.findings)

    def dataset(self, splitting: Splitting, *, to_train: bool = True) -> "SourceDataset":
        """Divides the images. With `to_train`, an empty training or validation split is an error."""
        findings = Findings()
        return SourceDataset(self, self.splitter.split(splitting, findings), splitting, findings, to_train)

    def dataset_of(self, places: Places, *, to_train: bool) -> "SourceDataset":
        return SourceDataset(self, places, Splitting(), Findings(), to_train)


class SourceDataset(Dataset):
    """One division of a source's images into splits."""

    def __init__(
        self, source: Source, places: Places, splitting: Splitting, findings: Findings, to_train: bool
    ) -> None:
        self._source, self.location, classes = source, source.location, source.classes
        self._splits = {name: [source.splitter.images[index] for index in each] for name, each in places.items()}
        counts = {split: _count(images, len(classes)) for split, images in self._splits.items()}
        leaks = source.splitter.leaks(places, splitting, findings)
        if to_train and not source.findings.errors:  # Errors are the likely cause of an empty split.
            _check_splits(counts, classes, _divided_by_us(source.splitter, splitting), findings)
        self.summary = Summary(
            source.format,
            classes,
            counts,
            _fingerprint(classes, self._splits),
            source.findings.notes() + findings.notes(),
            list(map(as_unicode, source.findings.errors + findings.errors)),
            source.category_ids,
            source.sample_range,
            leaks,
            splitting,
        )

    def as_stored(self, fingerprint: str) -> Dataset:
        splitter = self._source.splitter
        if fingerprint == self.summary.fingerprint or not splitter.lacks_validation:
            return self
        earlier = self._source.dataset_of(splitter.split_by_hash(), to_train=True)
        return earlier if earlier.summary.fingerprint == fingerprint else self

    def for_scoring(self, split: str | None, trained_on: TrainedOn | None) -> Dataset:
        source, splitter = self._source, self._source.splitter
        if trained_on and split != "all":
            with suppress(AroError):  # Its --group need not fit another dataset.
                same = source.dataset(trained_on.splitting, to_train=False).as_stored(trained_on.fingerprint)
                if same.summary.fingerprint == trained_on.fingerprint:
                    return same
        if list(splitter.own) == ["train"] and split in (None, "all"):
            return source.dataset_of({"all": splitter.own["train"]}, to_train=False)
        if splitter.lacks_validation and not trained_on:  # Weights without the record are from before 0.4.0.
            return source.dataset_of(splitter.split_by_hash(), to_train=False)
        return source.dataset(Splitting(), to_train=False)

    def _samples(self, split: str) -> Iterator[Sample]:
        images = self._splits[split]
        batches = (images[start : start + _READ_TOGETHER] for start in range(0, len(images), _READ_TOGETHER))
        for samples in in_parallel(lambda batch: list(map(_sample, batch)), batches, cores()):
            yield from samples


def _sample(image: CheckedImage) -> Sample:
    data = image.path.read_bytes()
    if hashlib.sha256(data).digest() != image.digest:
        raise AroError(f"{image.path} changed while it was being read. Run the command again.")
    return Sample(as_unicode(image.path.name), data, image.annotation)


def _count(images: list[CheckedImage], class_count: int) -> SplitCounts:
    labels = [image.annotation.trained_labels for image in images]
    per_class = np.bincount(np.concatenate([np.empty(0, np.int32), *labels]), minlength=class_count)
    return SplitCounts(len(images), int(per_class.sum()), sum(not len(row) for row in labels), per_class.tolist())


def _divided_by_us(splitter: Splitter, splitting: Splitting) -> tuple[str, ...]:
    """Names the splits that we made from one pool of images."""
    if splitting.resplit:
        return tuple(SPLIT_NAMES)
    return ("train", "val") if splitter.lacks_validation else ()


def _check_splits(
    counts: dict[str, SplitCounts], classes: list[str], divided: tuple[str, ...], findings: Findings
) -> None:
    """Refuses splits that cannot be trained or scored on, and notes the classes that they lack."""
    with_boxes = sum(each.images - each.backgrounds for split, each in counts.items() if split in divided)
    for split in ("train", "val"):
        if split not in counts or not counts[split].images:
            findings.errors.append(f"The {split} split has no images. Only `aro eval` can do without.")
        elif not counts[split].boxes:
            remedy = (
                f"Boxes are in too few images ({with_boxes}), or in one group, to be on both sides of a split. "
                "Label more images, or give your own validation split."
                if with_boxes
                else "Each label file must be named as its image is."
            )
            findings.errors.append(f"The {split} split has no boxes. {remedy}")
        else:
            effect = "cannot be learned" if split == "train" else "do not count in the fitness"
            for name, boxes in zip(classes, counts[split].boxes_per_class, strict=True):
                if not boxes:
                    findings.note(f"classes absent from {split}, which {effect}", name)


def _fingerprint(classes: list[str], splits: dict[str, list[CheckedImage]]) -> str:
    # Runs store this value, so its definition is part of their format.
    digest = hashlib.sha256(msgspec.json.encode(classes))
    for split, images in splits.items():
        digest.update(f"{split}:{len(images)}:".encode())
        for image in images:
            annotation = image.annotation
            digest.update(image.digest + f"{len(annotation.labels)}:".encode())
            digest.update(annotation.boxes.tobytes() + annotation.labels.tobytes() + annotation.crowd.tobytes())
    return digest.hexdigest()
