"""Markers: the records of which files in a folder our commands wrote.

A command leaves `.aro-COMMAND` in its output folder, with a line of JSON for each file. Where a folder of
0.3.0 has an empty marker, or none, its files are known by their names.
"""

import json
import os
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq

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
    """Returns the files that `command` wrote in `folder`, by their paths from there. Some may be gone."""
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


def outputs_in(folder: str, commands: Iterable[str], *, with_demo_and_run: bool) -> set[str]:
    """Returns the paths, from `folder`, of what `commands` wrote there, and perhaps a demo's or a run's files."""
    names: set[str] = set()
    if not any(os.access(f"{folder}/{sign}", os.F_OK) for sign in _SIGNS):
        return names
    root = Path(folder)
    for command in commands:
        # Enhanced images are data once the user has put labels beside them.
        labelled = command == "enhance" and (root / "labels").is_dir()
        names.update(name for name in written_by(command, root) if not (labelled and "/" in name))
    if with_demo_and_run and is_demo(root):
        names.update(_matching(root, _DEMO_FILES))
    if with_demo_and_run and os.access(root / _FIRST_RECORD, os.F_OK):
        names.add(TRIAL_FILES)
    return names


def visible_files(folder: Path) -> Iterator[Path]:
    """Yields every file at any depth whose name is not hidden, our outputs included."""
    return (path for path in folder.rglob("[!.]*") if path.is_file())


def _matching(folder: Path, pattern: str) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in visible_files(folder))
    return [name for name in names if re.fullmatch(pattern, name)]


def _unlisted(command: str, folder: Path) -> dict[str, Stamp]:
    """Recognises the files behind an empty marker of 0.3.0, by their names and times.

    It touched the marker before each write, and its last writes were those at the top.
    """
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
    """Recognises the plots of 0.3.0, which left no marker, by the chart's header."""
    with suppress(OSError), (folder / "labels.png").open("rb") as file:
        header = file.read(128)
        if header[16:24] == _PLOT_SIZE and b"Matplotlib" in header and (folder / "samples.jpg").exists():
            return {"labels.png": None, "samples.jpg": None}
    return {}


def is_demo(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / DEMO_MARKER).read_bytes().strip() == DEMO_NOTICE.encode()
    return False
