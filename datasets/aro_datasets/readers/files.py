"""The file look-ups that readers share. Letter case never matters, since it does not on Windows and macOS."""

import os
import re
import unicodedata
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, lru_cache
from itertools import filterfalse
from pathlib import Path

from aro_datasets.decoding.file_types import COMMON_IMAGE_SUFFIXES, UNREADABLE_SUFFIXES
from aro_datasets.errors import AroError
from aro_datasets.images import IMAGE_SUFFIXES
from aro_datasets.schema import SPLIT_NAMES
from aro_datasets.storage.markers import UserFiles

IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img")
MAX_DEPTH = 32
ANY_IMAGE = IMAGE_SUFFIXES | UNREADABLE_SUFFIXES

_SPLIT_OF = {alias: split for split, aliases in SPLIT_NAMES.items() for alias in aliases}
_NEUTRAL_WORDS = {"set", "data", "split", "obj", *IMAGE_FOLDERS}
_SURVEYED_DEPTH, _SURVEYED_FOLDERS = 6, 2000


class _View:
    """Lists each folder once, however many readers ask."""

    def __init__(self, files: UserFiles) -> None:
        self.files = files
        self.contents: dict[Path, list[tuple[Path, str]]] = {}
        self.partial: set[Path] = set()
        """The folders of which something was left out."""
        self.folders: dict[Path, list[Path]] = {}
        self.names: dict[Path, dict[str, Path]] = {}


_view: ContextVar[_View] = ContextVar("view")


def folded(name: str) -> str:
    """macOS also stores an accent apart from its letter, and finds the file by either spelling."""
    return unicodedata.normalize("NFC", name).lower()


@contextmanager
def looking_at(files: UserFiles) -> Iterator[None]:
    """Within it, every look-up sees these files only."""
    token = _view.set(_View(files))
    try:
        yield
    finally:
        _view.reset(token)


def accept_outputs_at(place: Path) -> None:
    """For a folder that the dataset's own file names: it is read even if we wrote it."""
    (view := _view.get()).files.name(place)
    while view.partial:
        folder = view.partial.pop()
        for known in (view.contents, view.folders, view.names):
            known.pop(folder, None)


def _contents(folder: Path) -> list[tuple[Path, str]]:
    """Each path with its ending, less our outputs and what file managers and archivers leave behind."""
    view = _view.get()
    if folder not in view.contents:
        paths = view.files.within(folder) if folder.is_dir() else []
        if folder.is_dir() and len(paths) < len(os.listdir(folder)):  # noqa: PTH208  # Paths are slow to make.
            view.partial.add(folder)
        view.contents[folder] = [(path, path.suffix.lower()) for path in paths]
    return view.contents[folder]


def subfolders(folder: Path) -> list[Path]:
    known = _view.get().folders
    if folder not in known:
        known[folder] = [
            path for path, ending in _contents(folder) if ending not in COMMON_IMAGE_SUFFIXES and path.is_dir()
        ]
    return known[folder]


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    return [path for path, ending in _contents(folder) if ending in suffixes]


def files_except(folder: Path, suffixes: Collection[str]) -> list[Path]:
    return [path for path, ending in _contents(folder) if ending not in suffixes and path.is_file()]


def files_under(folder: Path, suffixes: Collection[str], ordered: bool = True) -> list[Path]:
    files: list[Path] = []
    pending, seen = [(folder, 0)], set()
    while pending:
        current, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise AroError(f"{folder} has folders nested deeper than the limit of {MAX_DEPTH}.")
        if current.resolve() not in seen:  # Links may form a loop.
            seen.add(current.resolve())
            below = subfolders(current)
            files += filterfalse(set(below).__contains__, files_in(current, suffixes))
            pending += [(path, depth + 1) for path in below]
    return sorted(files) if ordered else files


def survey(place: Path) -> list[Path]:
    """The files near the top of a place that may be anything, even a home folder."""
    if not place.is_dir():
        return [place]
    files: list[Path] = []
    pending = deque([(place, 0)])
    for _ in range(_SURVEYED_FOLDERS):
        if not pending:
            break
        folder, depth = pending.popleft()
        with suppress(OSError):
            below = subfolders(folder)
            files += filterfalse(set(below).__contains__, (path for path, _ in _contents(folder)))
            pending += [(path, depth + 1) for path in below if depth < _SURVEYED_DEPTH]
    return files


def child(folder: Path, *names: str) -> Path | None:
    """The first of the lower-case `names` that is in `folder`."""
    known = _view.get().names
    if folder not in known:
        known[folder] = {folded(path.name): path for path, _ in _contents(folder)}
    return next((known[folder][name] for name in names if name in known[folder]), None)


def existing(base: Path, parts: Sequence[str]) -> Path | None:
    if (exact := base.joinpath(*parts)).exists():
        return exact
    found: Path | None = base
    for part in parts:
        found = found and child(found, folded(part))
    return found if parts else None


def as_path(text: str) -> Path:
    return Path(text.replace("\\", "/"))


def split_in(name: str) -> str | None:
    """The one split that a name such as `instances_val2017` mentions."""
    splits = {_SPLIT_OF[word] for word in _words(name) if word in _SPLIT_OF}
    return splits.pop() if len(splits) == 1 else None


def split_named(name: str) -> str | None:
    """For a name that says nothing else, such as `Train`, `val2017` or `test_set`, but not `val_predictions`."""
    return split_in(name) if set(_words(name)) <= {*_SPLIT_OF, *_NEUTRAL_WORDS} else None


def split_folder(folder: Path, split: str) -> Path | None:
    if exact := child(folder, *SPLIT_NAMES[split]):
        return exact
    named = [path for path in subfolders(folder) if split_named(path.name) == split]
    if len(named) > 1:
        raise AroError(f"{named[0]} and {named[1]} could both be the {split} split. Name them in a data.yaml.")
    return named[0] if named else None


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())


class ImageIndex:
    """Finds images by name, where a label file's paths no longer hold."""

    def __init__(self, root: Path, *folders: Path) -> None:
        """With `folders`, the rest of `root` is not searched."""
        self._root, self._folders = root, folders or (root,)

    def find(self, stated: Path, split: str | None) -> Path | None:
        """The image whose path ends most like `stated`. It is never another split's namesake."""
        found = self._by_name.get(folded(stated.name), [])
        wanted = _last_split(stated.parts[:-1]) or split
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
        return _last_split(image.parts[len(self._root.parts) : -1])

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


@lru_cache(1024)
def _last_split(folders: tuple[str, ...]) -> str | None:
    return next(filter(None, map(split_named, reversed(folders))), None)


def split_of_path(stated: Path) -> str | None:
    return _last_split(stated.parts[:-1])


def _common_tail(one: Path, other: Path) -> int:
    pairs: Iterable[tuple[str, str]] = zip(reversed(one.parts), reversed(other.parts), strict=False)
    return next((index for index, (a, b) in enumerate(pairs) if folded(a) != folded(b)), len(other.parts))
