"""Reading each image of a dataset once, to check it and its boxes."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from aro_datasets.dataset.thumbnails import thumbnail
from aro_datasets.decoding.decoders import read_image_file, read_samples
from aro_datasets.decoding.sample_ranges import (
    Extremes,
    SampleRange,
    deep_extremes,
    flattens,
    in_words,
    shared_range,
)
from aro_datasets.errors import AroError
from aro_datasets.images import as_rgb, in_parallel
from aro_datasets.readers.checks import Findings, clean_boxes
from aro_datasets.readers.listing import Entry
from aro_datasets.schema import Annotation


@dataclass(frozen=True, slots=True)
class CheckedImage:
    """A readable image with its checked boxes, and what splitting and scaling need to know of it."""

    path: Path
    digest: bytes
    annotation: Annotation
    thumbnail: bytes
    extremes: Extremes | None = None
    """None for an 8-bit image."""


def check_images(entries: list[Entry], findings: Findings, on_image: Callable[[], None]) -> Iterator[CheckedImage]:
    """Yields the sound images. What is wrong with the others goes to `findings`."""
    for entry, measured in zip(entries, in_parallel(_measure, entries), strict=True):
        on_image()
        if isinstance(measured, str):
            findings.errors.append(measured)
            continue
        digest, width, height, small, extremes = measured
        try:
            annotation = clean_boxes(entry.read_boxes(width, height), width, height, findings)
            yield CheckedImage(entry.image, digest, annotation, small, extremes)
        except (AroError, OSError) as error:
            findings.errors.append(str(error))


def sample_range(images: Iterable[CheckedImage], findings: Findings) -> SampleRange | None:
    """Chooses one range for all images that are not 8-bit, and notes them. Returns None if there are none."""
    deep = [(image.path, image.extremes) for image in images if image.extremes]
    if found := shared_range([extremes for _, extremes in deep]):
        for path, extremes in deep:
            findings.note(f"images that are not 8-bit, scaled so that {in_words(found)}", path)
            if flattens(found, extremes.of_scene):
                findings.note("images that this scaling leaves nearly flat, perhaps from another camera", path)
    return found


def _measure(entry: Entry) -> tuple[bytes, int, int, bytes, Extremes | None] | str:
    """Returns the image's digest, width, height, thumbnail and extremes, or what is wrong with it."""
    try:
        data = read_image_file(entry.image)
        samples = read_samples(data, str(entry.image))
    except (AroError, OSError) as error:
        return str(error)
    extremes = deep_extremes(samples)
    pixels = as_rgb(samples, shared_range([extremes] if extremes else []))
    return hashlib.sha256(data).digest(), pixels.shape[1], pixels.shape[0], thumbnail(pixels), extremes
