"""The images and videos that a user points at."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from aro_datasets.decoding.decoders import frame_count, may_be_deep, read_image_file, read_samples
from aro_datasets.decoding.file_types import (
    COMMON_IMAGE_SUFFIXES,
    HEAD_BYTES,
    MEDIA_SUFFIXES,
    VIDEO_SUFFIXES,
    is_sidecar,
    starts_as_image,
    starts_as_video,
)
from aro_datasets.decoding.sample_ranges import Extremes, SampleRange, extremes_of, shared_range
from aro_datasets.enhancement import Image
from aro_datasets.errors import AroError
from aro_datasets.images import decode, in_parallel
from aro_datasets.storage.markers import UserFiles


class Medium(NamedTuple):
    path: Path
    name: str
    """Relative to the source."""

    @property
    def is_video(self) -> bool:
        suffix = self.path.suffix.lower()
        return suffix in VIDEO_SUFFIXES if suffix in MEDIA_SUFFIXES else starts_as_video(_head(self.path))

    @property
    def copy_name(self) -> str:
        """For an image that is made from this one."""
        return self.name if self.path.suffix.lower() in COMMON_IMAGE_SUFFIXES else f"{self.name}.png"

    def image(self, sample_range: SampleRange | None, left_out: list[str]) -> Image | None:
        """The first frame. Whatever is not read is named in `left_out`."""
        try:
            data = read_image_file(self.path)
            image = decode(data, str(self.path), sample_range)
        except (AroError, OSError) as error:
            left_out.append(f"{self.path}: {error.strerror}." if isinstance(error, OSError) else str(error))
            return None
        if (frames := frame_count(data)) > 1:
            left_out.append(f"{self.path}: all but the first of its {frames} frames. Save each as an image.")
        return image


def list_media(source: Path, suffixes: frozenset[str], out: Path) -> list[Medium]:
    """A file, or those under a folder, less hidden ones and our own outputs.

    A file whose suffix tells nothing is listed if it begins as an image or a video does.
    """
    source, out = source.absolute(), out.resolve()
    if source.resolve().is_relative_to(out):
        raise AroError(f"{source} lies in --out, where it could be overwritten. Give another --out.")
    root, paths = (
        (source, _files_under(source, UserFiles(source))) if source.is_dir() else (source.parent, iter([source]))
    )
    media = [Medium(path, path.relative_to(root).as_posix()) for path in paths if _is_medium(path, suffixes)]
    if not media:
        raise AroError(f"Found nothing to read at {source}. Give an image, a video, or a folder of them.")
    return media


def range_of(media: Sequence[Medium]) -> SampleRange | None:
    """As a dataset of these images would have it. Of an 8-bit image, usually only the header is read."""
    images = (each.path for each in media if not each.is_video)
    return shared_range([found for found in in_parallel(_extremes, filter(_may_be_deep, images)) if found])


def _may_be_deep(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return may_be_deep(file)
    return False


def _extremes(path: Path) -> Extremes | None:
    with suppress(AroError, OSError):  # It is named when its turn comes.
        samples = read_samples(read_image_file(path), str(path))
        return None if samples.dtype == np.uint8 else extremes_of(samples)
    return None


def _is_medium(path: Path, suffixes: frozenset[str]) -> bool:
    if (suffix := path.suffix.lower()) in MEDIA_SUFFIXES:
        return suffix in suffixes and not is_sidecar(path)
    return starts_as_image(head := _head(path)) or starts_as_video(head)


def _head(path: Path) -> bytes:
    with suppress(OSError):
        if path.is_file():  # Opening a pipe would wait for ever.
            with path.open("rb") as file:
                return file.read(HEAD_BYTES)
    return b""


def _files_under(folder: Path, files: UserFiles, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) not in above:  # A link may lead back up.
        for path in files.within(folder):
            yield from _files_under(path, files, (*above, real)) if path.is_dir() else [path]


def write_image(path: Path, image: Image) -> None:
    path.write_bytes(cv2.imencode(path.suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].data)
