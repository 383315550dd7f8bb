"""Lists and walks the user's folders, leaving out hidden files and our own outputs."""

import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from aro_datasets.storage.cache import CACHED_YOLO_NAME
from aro_datasets.storage.markers import COMMANDS, marker_of, outputs_in
from aro_datasets.text import folded

_DEEPEST_OUTPUT = 8
_NEVER_DATA = ("plots", "eval")


class Contents:
    """What is directly in one folder, in sorted order."""

    def __init__(self, paths: Iterable[Path], never_folders: Collection[str]) -> None:
        self.entries = [(path, path.suffix.lower()) for path in paths]
        """Each file and folder, with its suffix in lower case."""
        self._never_folders = never_folders

    @cached_property
    def folders(self) -> list[Path]:
        return [path for path, suffix in self.entries if suffix not in self._never_folders and path.is_dir()]

    @cached_property
    def by_name(self) -> dict[str, Path]:
        return {folded(path.name): path for path, _ in self.entries}


class UserFiles:
    """The user's files, with each folder listed once.

    Our outputs count as the user's in a folder that they have named, or named a part of. With `with_yolo`, those
    of `aro data yolo` count everywhere. What has a suffix in `never_folders` is taken for a file unchecked.
    """

    def __init__(self, *named: Path, with_yolo: bool = False, never_folders: Collection[str] = ()) -> None:
        self._never_folders = never_folders
        self._commands = [command for command in COMMANDS if not (with_yolo and command == "yolo")]
        self._contents: dict[Path, Contents] = {}
        self._with_outputs: set[Path] = set()
        # These keep folders as text: with thousands of them, making paths would take most of a listing's time.
        self._named: set[str] = set()
        self._real: dict[str, str] = {}
        self._outputs: dict[str, list[tuple[set[str], str]]] = {}
        for place in named:
            self.name(place)

    def name(self, place: Path) -> None:
        """Records that the user, or their dataset's file, has named `place`. It is read even if we wrote it."""
        real = Path(os.path.realpath(place))
        self._named.update(map(str, (real, *real.parents)))
        self._outputs.clear()
        while self._with_outputs:
            del self._contents[self._with_outputs.pop()]

    def contents(self, folder: Path) -> Contents:
        """Lists a folder. Anything else has no contents."""
        if folder not in self._contents:
            entries = list(self._entries(str(folder), _DEEPEST_OUTPUT)) if folder.is_dir() else []
            names = sorted(entry.name for entry, is_output in entries if not is_output)
            self._contents[folder] = Contents((folder / name for name in names), self._never_folders)
            if len(names) < len(entries):
                self._with_outputs.add(folder)
        return self._contents[folder]

    def walk(
        self, top: Path, enters: Callable[[Path, int], bool] = lambda *_: True, *, nearest_first: bool = False
    ) -> Iterator[Path]:
        """Yields the files under `top`, from the folders that `enters` accepts, given their depth.

        A link that leads back up is not followed.
        """
        pending: deque[tuple[Path, tuple[str, ...]]] = deque([(top, ())])
        while pending:
            folder, above = pending.popleft() if nearest_first else pending.pop()
            if (real := self._real_path(str(folder))) not in above and enters(folder, len(above)):
                contents = self.contents(folder)
                folders = set(contents.folders)
                yield from (path for path, _ in contents.entries if not (folders and path in folders))
                pending += [(each, (*above, real)) for each in contents.folders]

    def skipped_yolo_copies(self) -> list[Path]:
        """Returns the folders of `aro data yolo` that have been left out so far."""
        seen = self._outputs if "yolo" in self._commands else {}
        folders = (Path(real) for real, above in seen.items() if above and real not in self._named)
        return sorted(folder for folder in folders if os.access(marker_of(folder, "yolo"), os.F_OK))

    def _real_path(self, folder: str) -> str:
        if folder not in self._real:
            self._real[folder] = os.path.realpath(folder)
        return self._real[folder]

    def _entries(self, folder: str, depth: int) -> Iterator[tuple[os.DirEntry[str], bool]]:
        """Yields each entry that is not hidden, and whether it is an output or holds nothing else."""
        real = self._real_path(folder)
        above = self._outputs_above(real)
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith((".", "__MACOSX")):
                    listed = any(way + entry.name in names for names, way in above)
                    yield entry, listed or self._holds_only_outputs(entry, real, depth)

    def _holds_only_outputs(self, entry: os.DirEntry[str], real_parent: str, depth: int) -> bool:
        found = False
        with suppress(OSError):  # Whoever reads it will say what is wrong.
            if depth and entry.is_dir():
                if CACHED_YOLO_NAME.fullmatch(entry.name):
                    return True
                if not entry.is_symlink():
                    self._real[entry.path] = os.path.join(real_parent, entry.name)  # noqa: PTH118
                for _, found in self._entries(entry.path, 0 if entry.is_symlink() else depth - 1):
                    if not found:
                        break
        return found

    def _outputs_above(self, real: str) -> list[tuple[set[str], str]]:
        """Returns, for this folder and each above it that has outputs, their names and the way from it to here."""
        if real not in self._outputs:
            parent, name = os.path.split(real)
            above = [(names, f"{way}{name}/") for names, way in self._outputs_above(parent)] if name else []
            named = real in self._named
            own = outputs_in(real, _NEVER_DATA if named else self._commands, with_demo_and_run=not named)
            self._outputs[real] = [*above, (own, "")] if own else above
        return self._outputs[real]
