"""The images and videos that a user points at."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2

from aro_datasets.enhancement import Image
from aro_datasets.errors import AroError
from aro_datasets.images import decode
from aro_datasets.markers import UserFiles

VIDEO_SUFFIXES = frozenset(
    {
        ".mp4",
        ".m4v",
        ".mov",
        ".avi",
        ".mkv",
        ".webm",
        ".mpg",
        ".mpeg",
        ".wmv",
        ".mts",
        ".m2ts",
        ".ts",
        ".flv",
        ".3gp",
        ".mxf",
    }
)


class Medium(NamedTuple):
    path: Path
    name: str
    """Relative to the source."""

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES

    def image(self) -> Image:
        try:
            return decode(self.path.read_bytes(), str(self.path))
        except OSError as error:
            raise AroError(f"{self.path}: {error.strerror}.") from error


def list_media(source: Path, suffixes: frozenset[str], out: Path) -> list[Medium]:
    """A file, or those under a folder, less hidden ones and our own outputs."""
    source, out = source.absolute(), out.resolve()
    if source.resolve().is_relative_to(out):
        raise AroError(f"{source} lies in --out, where it could be overwritten. Give another --out.")
    root, paths = (
        (source, _files_under(source, UserFiles(source))) if source.is_dir() else (source.parent, iter([source]))
    )
    media = [Medium(path, path.relative_to(root).as_posix()) for path in paths if path.suffix.lower() in suffixes]
    if not media:
        raise AroError(f"Found nothing to read at {source}. Files must end in {', '.join(sorted(suffixes))}.")
    return media


def _files_under(folder: Path, files: UserFiles, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) not in above:  # A link may lead back up.
        for path in files.within(folder):
            yield from _files_under(path, files, (*above, real)) if path.is_dir() else [path]


def write_image(path: Path, image: Image) -> None:
    path.write_bytes(cv2.imencode(path.suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].data)
