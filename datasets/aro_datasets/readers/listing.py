"""What readers return, and the file look-ups they share."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from aro_datasets.checks import RawBox


@dataclass(frozen=True, slots=True)
class Entry:
    image: Path
    read_boxes: Callable[[int, int], Iterable[RawBox]]
    """Takes the image's width and height, which only decoding tells for certain."""


@dataclass(frozen=True)
class Listing:
    format: str
    classes: list[str]
    splits: dict[str, list[Entry]]


def visible(folder: Path) -> list[Path]:
    """The folder's contents, less what file managers and archivers leave behind."""
    if not folder.is_dir():
        return []
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    files, pending, seen = [], [folder], set()
    while pending:
        current = pending.pop()
        if current.resolve() not in seen:  # Links may form a loop.
            seen.add(current.resolve())
            for path in visible(current):
                if path.suffix.lower() in suffixes:
                    files.append(path)
                elif path.is_dir():
                    pending.append(path)
    return sorted(files)


def child(folder: Path, *names: str) -> Path | None:
    """The first of the lower-case `names` that is in `folder`, in any letter case."""
    present = {path.name.lower(): path for path in visible(folder)}
    return next((present[name] for name in names if name in present), None)
