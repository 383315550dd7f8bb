"""The images and videos that a user points at, and a folder for what is made of them."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2

from aro_datasets.enhancement import Image
from aro_datasets.errors import AroError
from aro_datasets.images import decode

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

_MARKER = ".aro-{command}"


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
    """A file, or those under a folder, less hidden ones and those under `out`."""
    source, out = source.absolute(), out.resolve()
    if source.resolve().is_relative_to(out):
        raise AroError(f"{source} lies in --out, where it could be overwritten. Give another --out.")
    root, paths = (source, _files_under(source, out)) if source.is_dir() else (source.parent, iter([source]))
    media = [Medium(path, path.relative_to(root).as_posix()) for path in paths if path.suffix.lower() in suffixes]
    if not media:
        raise AroError(f"Found nothing to read at {source}. Files must end in {', '.join(sorted(suffixes))}.")
    return media


def _files_under(folder: Path, out: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) != out and real not in above:  # A link may lead back up.
        for path in sorted(folder.glob("[!.]*")):
            yield from _files_under(path, out, (*above, real)) if path.is_dir() else [path]


class OutputFolder:
    """It must be new, empty, or filled by the same command, so that nothing of the user's is overwritten."""

    def __init__(self, root: Path, command: str) -> None:
        self.root, self._marker = root, root / _MARKER.format(command=command)
        if root.exists() and not self._marker.exists() and any(root.glob("[!.]*")):
            raise AroError(f"{root} holds other files. Give a new or empty folder for --out.")
        self._taken: set[str] = set()

    def place(self, name: str, suffix: str = "") -> Path:
        """A path of its own for each call. It gains `suffix` unless it has it."""
        path = self.root / (name if name.lower().endswith(suffix) else name + suffix)
        while str(path).lower() in self._taken:
            path = path.with_stem(path.stem + "_")
        self._taken.add(str(path).lower())
        path.parent.mkdir(parents=True, exist_ok=True)
        self._marker.touch()
        return path

    def image_place(self, name: str) -> Path:
        return self.place(name, ".jpg" if name.lower().endswith(".jfif") else "")


def write_image(path: Path, image: Image) -> None:
    path.write_bytes(cv2.imencode(path.suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].data)
