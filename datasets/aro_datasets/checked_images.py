"""Reading each image of a dataset once, to check it and its boxes."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from aro_datasets.checks import Findings, clean_boxes
from aro_datasets.dataset import Annotation
from aro_datasets.errors import AroError
from aro_datasets.images import MAX_IMAGE_BYTES, decode, in_parallel
from aro_datasets.readers.listing import Entry
from aro_datasets.text import read_within
from aro_datasets.thumbnails import thumbnail


@dataclass(frozen=True, slots=True)
class CheckedImage:
    path: Path
    digest: bytes
    annotation: Annotation
    thumbnail: bytes


def check_images(entries: list[Entry], findings: Findings, on_image: Callable[[], None]) -> Iterator[CheckedImage]:
    """The sound images. What is wrong with the others goes to `findings`."""
    for entry, measured in zip(entries, in_parallel(_measure, entries), strict=True):
        on_image()
        if isinstance(measured, str):
            findings.errors.append(measured)
            continue
        digest, width, height, small = measured
        try:
            annotation = clean_boxes(entry.read_boxes(width, height), width, height, findings)
            yield CheckedImage(entry.image, digest, annotation, small)
        except (AroError, OSError) as error:
            findings.errors.append(str(error))


def sample_range(images: Iterable[CheckedImage], findings: Findings) -> tuple[float, float] | None:
    return None


def _measure(entry: Entry) -> tuple[bytes, int, int, bytes] | str:
    """The image's digest, width, height and thumbnail, or what is wrong with it."""
    try:
        data = read_within(entry.image, MAX_IMAGE_BYTES, "an image")
        pixels = decode(data, str(entry.image))
    except (AroError, OSError) as error:
        return str(error)
    return hashlib.sha256(data).digest(), pixels.shape[1], pixels.shape[0], thumbnail(pixels)
