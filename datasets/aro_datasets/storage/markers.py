"""Tells the files that our commands wrote from the user's own.

A command leaves `.aro-COMMAND` in its output folder, with a line of JSON for each file. Where a folder of
0.3.0 has an empty marker, or none, its files are known by their names.
"""

import json
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq

from aro_datasets.storage.cache import CACHED_YOLO_NAME

COMMANDS = ("predict", "enhance", "eval", "plots", "yolo", "export")
DEMO_MARKER = "SYNTHETIC.txt"
DEMO_NOTICE = "The demo's images are synthetic. Its scores say nothing about real photographs."
TRIAL_FILES = "files"
"""The folder of a run that keeps what a user's function wrote."""

Stamp = list[int] | None
"""A file's size and time as we left it. None if the command was killed before it could tell."""

_UNLISTED = {
    "predict": r"predictions\.(json|parquet)|(drawn|heatmaps)/.+\.(?!txt$|xml$|json$)\w+",
    "enhance": r"sheet\.jpg|scores\.parquet|images/.+\.(?!txt$|xml$|json$)\w+",
    "eval": r"scores\.json|(pr_curve|f1_curve|confusion)\.png",
}
_DEMO_FILES = r"images/(data\.yaml|(train|val)/(images/\d{4}\.jpg|labels/\d{4}\.txt))"
_PLOT_SIZE = struct.pack(">II", 1210, 990)
_LAST_WRITE_SECONDS = 60
_DEEPEST_OUTPUT = 8
_FIRST_RECORD = "journal/00000000.json"
_SIGNS = (*(f".aro-{command}" for command in COMMANDS), "labels.png", DEMO_MARKER, _FIRST_RECORD)
"""A folder without any of these has no outputs at its top."""


def marker_of(folder: Path, command: str) -> Path:
    return folder / f".aro-{command}"


def stamp_of(file: Path) -> list[int]:
    found = file.lstat()
    return [found.st_size, found.st_mtime_ns]


def marker_line(name: str, stamp: Stamp = None) -> str:
    return json.dumps([name, stamp]) + "\n"


def written_by(command: str, folder: Path) -> dict[str, Stamp]:
    """The files that `command` wrote in `folder`, by their paths from there. Some may be gone."""
    marker = marker_of(folder, command)
    if not os.path.isfile(marker):  # noqa: PTH113  # Path.is_file raises in a folder that we may not enter.
        return _unmarked_plots(folder) if command == "plots" else {}
    if not (lines := marker.read_bytes().splitlines()):
        return _unlisted(command, folder)
    written: dict[str, Stamp] = {}
    for line in lines:
        with suppress(ValueError, TypeError):  # A kill may cut the last line.
            name, stamp = json.loads(line)
            if not (PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts):
                written[name] = stamp
    return written


def _matching(folder: Path, pattern: str) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file())
    return [name for name in names if re.fullmatch(pattern, name)]


def _unlisted(command: str, folder: Path) -> dict[str, Stamp]:
    """The marker was touched before each write, and the last writes were those at the top."""
    names = _matching(folder, _UNLISTED.get(command, ""))
    if command == "enhance":
        with suppress(OSError, pa.ArrowException), (folder / "scores.parquet").open("rb") as file:
            scored = {f"images/{name}" for name in pq.read_table(file, columns=["image"])[0].to_pylist()}
            names = [name for name in names if "/" not in name or {name, name.removesuffix(".jpg")} & scored]
    touched = marker_of(folder, command).stat().st_ctime

    def is_later(name: str) -> bool:
        return (folder / name).lstat().st_ctime > touched + (0 if "/" in name else _LAST_WRITE_SECONDS)

    return {name: [] if is_later(name) else None for name in names}  # No file has an empty stamp.


def _unmarked_plots(folder: Path) -> dict[str, Stamp]:
    with suppress(OSError), (folder / "labels.png").open("rb") as file:
        header = file.read(128)
        if header[16:24] == _PLOT_SIZE and b"Matplotlib" in header and (folder / "samples.jpg").exists():
            return {"labels.png": None, "samples.jpg": None}
    return {}


def is_demo(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / DEMO_MARKER).read_bytes().strip() == DEMO_NOTICE.encode()
    return False


class UserFiles:
    """Lists folders without our outputs, except those of a folder that the user has named, or named a part of."""

    def __init__(self, *named: Path, with_yolo: bool = False) -> None:
        self._commands = [command for command in COMMANDS if not (with_yolo and command == "yolo")]
        self._named: set[str] = set()
        # Folders are kept as text: with thousands of them, making paths would take most of a listing's time.
        self._real: dict[str, str] = {}
        self._written: dict[str, list[tuple[set[str], str]]] = {}
        for place in named:
            self.name(place)

    def name(self, place: Path) -> None:
        real = Path(os.path.realpath(place))
        self._named.update(map(str, (real, *real.parents)))
        self._written.clear()

    def skipped_yolo_copies(self) -> list[Path]:
        """The folders of `aro data yolo` that listings have passed over so far."""
        seen = self._written if "yolo" in self._commands else {}
        folders = (Path(real) for real, above in seen.items() if above and real not in self._named)
        return sorted(folder for folder in folders if os.access(marker_of(folder, "yolo"), os.F_OK))

    def within(self, folder: Path) -> list[Path]:
        """Sorted, and less what file managers and archivers leave behind."""
        names = (entry.name for entry, ours in self._entries(str(folder), _DEEPEST_OUTPUT) if not ours)
        return [folder / name for name in sorted(names)]

    def _entries(self, folder: str, depth: int) -> Iterator[tuple[os.DirEntry[str], bool]]:
        if folder not in self._real:
            self._real[folder] = os.path.realpath(folder)
        above = self._written_above(self._real[folder])
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith((".", "__MACOSX")):
                    listed = any(prefix + entry.name in written for written, prefix in above)
                    yield entry, listed or self._holds_only_ours(entry, self._real[folder], depth)

    def _holds_only_ours(self, entry: os.DirEntry[str], real_parent: str, depth: int) -> bool:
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

    def _written_above(self, real: str) -> list[tuple[set[str], str]]:
        """For this folder and each one above it that has outputs: their names, and the way from there to here."""
        if real not in self._written:
            parent, name = os.path.split(real)
            above = [(names, f"{way}{name}/") for names, way in self._written_above(parent)] if name else []
            if any(os.access(f"{real}/{sign}", os.F_OK) for sign in _SIGNS):
                above.append((self._written_in(Path(real), real in self._named), ""))
            self._written[real] = above
        return self._written[real]

    def _written_in(self, root: Path, named: bool) -> set[str]:
        # Charts are never data. Enhanced images are, once the user has put labels beside them.
        names: set[str] = set()
        for command in ["plots", "eval"] if named else self._commands:
            labelled = command == "enhance" and (root / "labels").is_dir()
            names.update(name for name in written_by(command, root) if not (labelled and "/" in name))
        if not named and is_demo(root):
            names.update(_matching(root, _DEMO_FILES))
        if not named and os.access(root / _FIRST_RECORD, os.F_OK):
            names.add(TRIAL_FILES)
        return names
