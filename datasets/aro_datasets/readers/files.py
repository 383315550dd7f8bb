"""The file look-ups that readers share. Letter case never matters, since it does not on Windows and macOS."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from itertools import count
from pathlib import Path

from aro_datasets.decoding.file_types import COMMON_IMAGE_SUFFIXES, IMAGE_SUFFIXES, UNREADABLE_SUFFIXES
from aro_datasets.errors import AroError
from aro_datasets.readers.split_names import split_named, split_of_folders, split_of_path
from aro_datasets.schema import SPLIT_NAMES
from aro_datasets.storage.user_files import UserFiles
from aro_datasets.text import folded

MAX_DEPTH = 32
ANY_IMAGE = IMAGE_SUFFIXES | UNREADABLE_SUFFIXES

_SURVEYED_DEPTH, _SURVEYED_FOLDERS = 6, 2000

_files: ContextVar[UserFiles] = ContextVar("files")


@contextmanager
def reading(source: Path, *, with_yolo: bool = False) -> Iterator[UserFiles]:
    """Makes the look-ups below share one listing of the user's files. They work only within it."""
    token = _files.set(files := UserFiles(source, with_yolo=with_yolo, never_folders=COMMON_IMAGE_SUFFIXES))
    try:
        yield files
    finally:
        _files.reset(token)


def accept_outputs_at(place: Path) -> None:
    """Has `place` read even if we wrote it, because the dataset's own file names it."""
    _files.get().name(place)


def subfolders(folder: Path) -> list[Path]:
    return _files.get().contents(folder).folders


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    return [path for path, suffix in _files.get().contents(folder).entries if suffix in suffixes]


def files_except(folder: Path, suffixes: Collection[str]) -> list[Path]:
    entries = _files.get().contents(folder).entries
    return [path for path, suffix in entries if suffix not in suffixes and path.is_file()]


def files_under(folder: Path, suffixes: Collection[str], ordered: bool = True) -> list[Path]:
    """Lists the files at any depth. A folder that several links lead to is read once."""
    seen: set[Path] = set()

    def is_new(current: Path, depth: int) -> bool:
        if depth > MAX_DEPTH:
            raise AroError(f"{folder} has folders nested deeper than the limit of {MAX_DEPTH}.")
        if (real := current.resolve()) in seen:
            return False
        seen.add(real)
        return True

    files = [path for path in _files.get().walk(folder, is_new) if path.suffix.lower() in suffixes]
    return sorted(files) if ordered else files


def survey(place: Path) -> list[Path]:
    """Lists the files near the top of a place that may be anything, even a home folder."""
    visits = count(1)

    def is_near_and_readable(folder: Path, depth: int) -> bool:
        if depth <= _SURVEYED_DEPTH and next(visits) <= _SURVEYED_FOLDERS:
            with suppress(OSError):
                subfolders(folder)
                return True
        return False

    return list(_files.get().walk(place, is_near_and_readable, nearest_first=True)) if place.is_dir() else [place]


def child(folder: Path, *names: str) -> Path | None:
    """Finds the first of the lower-case `names` that is in `folder`."""
    known = _files.get().contents(folder).by_name
    return next((known[name] for name in names if name in known), None)


def existing(base: Path, parts: Sequence[str]) -> Path | None:
    """Finds `parts` below `base`, in any letter case."""
    if (exact := base.joinpath(*parts)).exists():
        return exact
    found: Path | None = base
    for part in parts:
        found = found and child(found, folded(part))
    return found if parts else None


def as_path(text: str) -> Path:
    """Parses a path that may have been written on Windows."""
    return Path(text.replace("\\", "/"))


def split_folder(folder: Path, split: str) -> Path | None:
    if exact := child(folder, *SPLIT_NAMES[split]):
        return exact
    named = [path for path in subfolders(folder) if split_named(path.name) == split]
    if len(named) > 1:
        raise AroError(f"{named[0]} and {named[1]} could both be the {split} split. Name them in a data.yaml.")
    return named[0] if named else None


class ImageIndex:
    """Finds images by name, where a label file's paths no longer hold."""

    def __init__(self, root: Path, *folders: Path) -> None:
        """Searches `root`, or only `folders` if any are given."""
        self._root, self._folders = root, folders or (root,)

    def find(self, stated: Path, split: str | None) -> Path | None:
        """Finds the image whose path ends most like `stated`, and never a namesake in another split."""
        found = self._by_name.get(folded(stated.name), [])
        wanted = split_of_path(stated) or split
        if wanted and wanted in self._splits:
            own = [image for image in found if self._split_of(image) == wanted]
            found = own or [image for image in found if not self._split_of(image)]
        if len(found) == 1:
            return found[0]
        longest = max((_common_tail(image, stated) for image in found), default=0)
        found = [image for image in found if _common_tail(image, stated) == longest]
        if len(found) > 1:
            raise AroError(f"`{stated}` could mean {found[0]} or {found[1]}. Write the path in full.")
        return found[0] if found else None

    def _split_of(self, image: Path) -> str | None:
        return split_of_folders(image.parts[len(self._root.parts) : -1])

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        by_name = defaultdict(list)
        for folder in self._folders:
            for image in files_under(folder, ANY_IMAGE):
                by_name[folded(image.name)].append(image)
        return by_name

    @cached_property
    def _splits(self) -> set[str | None]:
        return {self._split_of(image) for images in self._by_name.values() for image in images}


def _common_tail(one: Path, other: Path) -> int:
    pairs: Iterable[tuple[str, str]] = zip(reversed(one.parts), reversed(other.parts), strict=False)
    return next((index for index, (a, b) in enumerate(pairs) if folded(a) != folded(b)), len(other.parts))
