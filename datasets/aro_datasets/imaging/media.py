"""The images and videos that a user points at."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import cv2

from aro_datasets.decoding.decoders import frame_count, may_be_deep, read_image_file, read_samples
from aro_datasets.decoding.file_types import (
    COMMON_IMAGE_SUFFIXES,
    MEDIA_SUFFIXES,
    VIDEO_SUFFIXES,
    is_sidecar,
    read_head,
    starts_as_image,
    starts_as_video,
)
from aro_datasets.decoding.sample_ranges import Extremes, SampleRange, deep_extremes, shared_range
from aro_datasets.enhancement import Image
from aro_datasets.errors import AroError
from aro_datasets.images import decode, in_parallel
from aro_datasets.storage.user_files import UserFiles


class Medium(NamedTuple):
    path: Path
    name: str
    """Relative to the source."""

    @property
    def is_video(self) -> bool:
        if (suffix := self.path.suffix.lower()) in MEDIA_SUFFIXES:
            return suffix in VIDEO_SUFFIXES
        return starts_as_video(read_head(self.path) or b"")

    @property
    def copy_name(self) -> str:
        """The name for an image that is made from this one."""
        return self.name if self.path.suffix.lower() in COMMON_IMAGE_SUFFIXES else f"{self.name}.png"

    def image(self, sample_range: SampleRange | None, left_out: list[str]) -> Image | None:
        """Reads the first frame. Whatever is not read is named in `left_out`."""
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
    """Lists a file, or those under a folder, less hidden ones and our own outputs.

    A file whose suffix tells nothing is listed if it begins as an image or a video does.
    """
    source, out = source.absolute(), out.resolve()
    if source.resolve().is_relative_to(out):
        raise AroError(f"{source} lies in --out, where it could be overwritten. Give another --out.")
    root, paths = (
        (source, sorted(UserFiles(source).walk(source))) if source.is_dir() else (source.parent, [source])
    )
    media = [Medium(path, path.relative_to(root).as_posix()) for path in paths if _is_medium(path, suffixes)]
    if not media:
        raise AroError(f"Found nothing to read at {source}. Give an image, a video, or a folder of them.")
    return media


def range_of(media: Sequence[Medium]) -> SampleRange | None:
    """Chooses the range that a dataset of these images would have. Of most 8-bit ones, only the header is read."""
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
        return deep_extremes(read_samples(read_image_file(path), str(path)))
    return None


def _is_medium(path: Path, suffixes: frozenset[str]) -> bool:
    if (suffix := path.suffix.lower()) in MEDIA_SUFFIXES:
        return suffix in suffixes and not is_sidecar(path)
    return starts_as_image(head := read_head(path) or b"") or starts_as_video(head)


def write_image(path: Path, image: Image) -> None:
    path.write_bytes(cv2.imencode(path.suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].data)
