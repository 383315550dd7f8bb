"""A dataset as its user has it: read in place, checked and counted, never changed."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from aro_datasets.checked_images import CheckedImage, check_images, sample_range
from aro_datasets.checks import Findings
from aro_datasets.dataset import SPLIT_NAMES, Dataset, Sample, SplitCounts, Summary
from aro_datasets.errors import AroError
from aro_datasets.images import in_parallel
from aro_datasets.machine import cores
from aro_datasets.readers import list_dataset
from aro_datasets.text import as_unicode

CARVED_SHARE = 0.2
_READ_TOGETHER = 8

Progress = Callable[[int, int], None]
"""Takes the images just done, and the total."""


class SourceDataset(Dataset):
    def __init__(self, source: Path, progress: Progress) -> None:
        source = source.expanduser().absolute()
        self.location = str(source)
        findings = Findings()
        listing = list_dataset(source, findings)
        total = sum(map(len, listing.splits.values()))
        splits = {
            split: list(check_images(entries, findings, lambda: progress(1, total)))
            for split, entries in listing.splits.items()
        }
        if "val" not in splits and splits.get("train"):
            splits["train"], splits["val"] = _carve(splits["train"], findings)
        self._splits = {split: splits[split] for split in SPLIT_NAMES if split in splits}
        counts = {split: _count(images, len(listing.classes)) for split, images in self._splits.items()}
        _note_leaks(self._splits, findings)
        _check_splits(counts, listing.classes, findings)
        fingerprint = _fingerprint(listing.classes, self._splits)
        samples = sample_range((image for images in self._splits.values() for image in images), findings)
        self.summary = Summary(
            listing.format,
            listing.classes,
            counts,
            fingerprint,
            findings.notes(),
            findings.errors,
            listing.category_ids,
            samples,
        )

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


def _carve(images: list[CheckedImage], findings: Findings) -> tuple[list[CheckedImage], list[CheckedImage]]:
    """Hold out the lowest hashes: the same choice on every machine, and copies of an image stay together."""
    digests = sorted({image.digest for image in images})
    held_out = set(digests[: max(1, round(len(digests) * CARVED_SHARE))])
    val = [image for image in images if image.digest in held_out]
    for image in val:
        findings.note("training images held out, since there is no validation split", image.path)
    return [image for image in images if image.digest not in held_out], val


def _count(images: list[CheckedImage], class_count: int) -> SplitCounts:
    labels = [image.annotation.labels[~image.annotation.crowd] for image in images]
    per_class = np.bincount(np.concatenate([np.empty(0, np.int32), *labels]), minlength=class_count)
    return SplitCounts(len(images), int(per_class.sum()), sum(not len(row) for row in labels), per_class.tolist())


def _note_leaks(splits: dict[str, list[CheckedImage]], findings: Findings) -> None:
    for split, earlier, role in (
        ("val", "train", "training"),
        ("test", "train", "training"),
        ("test", "val", "validation"),
    ):
        seen = {image.digest: image.path for image in splits.get(earlier, [])}
        for image in splits.get(split, []):
            if image.digest in seen:
                what = f"{split} images that are {role} images too, which flatters the scores"
                findings.note(what, f"{image.path} = {seen[image.digest]}")


def _check_splits(counts: dict[str, SplitCounts], classes: list[str], findings: Findings) -> None:
    if findings.errors:
        return  # They are the likely cause of an empty split.
    for split in ("train", "val"):
        if split not in counts or not counts[split].images:
            findings.errors.append(f"The {split} split has no images.")
        elif not counts[split].boxes:
            findings.errors.append(
                f"The {split} split has no boxes. Each label file must be named as its image is."
            )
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
