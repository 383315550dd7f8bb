"""Where a user's function works during a trial. What it prints goes to the log, and what it writes to the run."""

import os
import shutil
import sys
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from aro_datasets.host.local_paths import private_temporary_folder
from aro_datasets.redaction import redacted
from aro_datasets.storage.markers import TRIAL_FILES
from aro_datasets.storage.store import Store

_FIRST_LINES, _LAST_LINES, _LINE_LENGTH = 200, 50, 500
_KEPT_MEGABYTES = 100


class Workspace:
    """Collects a trial's output and files. Its methods return lines for the log."""

    def __init__(self, trial: int, store: Store, folder: Path, output: BinaryIO) -> None:
        self._trial, self._store, self._folder, self._output = trial, store, folder, output
        self._unended, self._count, self._finished = b"", 0, False
        self._last: deque[bytes] = deque(maxlen=_LAST_LINES)

    def printed(self) -> list[str]:
        """The new lines, until there are too many. Half a line waits, because it may hold half a secret."""
        _flush()
        first = []
        for piece in self._output:
            # A progress bar redraws its line, and only the last drawing counts.
            line = self._unended + piece
            line = line[line.rstrip(b"\r\n").rfind(b"\r") + 1 :]
            self._unended = b"" if line.endswith(b"\n") else line
            if not self._unended and line.strip():
                self._count += 1
                if self._count <= _FIRST_LINES:
                    first.append(self._shown(line))
                else:
                    self._last.append(line)
        return first

    def finish(self) -> list[str]:
        """Stores the files, and gives the rest of the output. A second call does nothing."""
        if self._finished:
            return []
        self._finished = True
        lines = self.printed()
        if (left_out := self._count - _FIRST_LINES - _LAST_LINES) > 0:
            lines.append(f"Trial {self._trial} printed {left_out} more lines, which are left out here.")
        lines += [self._shown(line) for line in (*self._last, self._unended) if line.strip()]
        return [*lines, *self._store_files()]

    def _shown(self, line: bytes) -> str:
        text = redacted(line.decode(errors="replace")).rstrip()
        return f"Trial {self._trial} | {text[:_LINE_LENGTH]}{'...' if len(text) > _LINE_LENGTH else ''}"

    def _store_files(self) -> Iterator[str]:
        sizes = {}
        for file in self._folder.rglob("*"):
            with suppress(OSError):  # A process that the function started may still be at work.
                if file.is_file() and not file.is_symlink():
                    sizes[file] = file.stat().st_size
        place, room, kept = f"{TRIAL_FILES}/{self._trial:06d}", _KEPT_MEGABYTES * 10**6, set()
        for file in sorted(sizes, key=sizes.__getitem__):
            if (room := room - sizes[file]) >= 0:
                with suppress(FileNotFoundError, PermissionError):
                    self._store.write(f"{place}/{file.relative_to(self._folder).as_posix()}", file.read_bytes())
                    kept.add(file)
        if kept:
            yield f"The files of trial {self._trial} are in {self._store.locate(place)}."
        if lost := [file.relative_to(self._folder).as_posix() for file in sizes if file not in kept]:
            yield (
                f"Not kept from trial {self._trial}: {', '.join(lost[:5])}{', ...' if lost[5:] else ''}. "
                f"The run takes {_KEPT_MEGABYTES} MB from a trial. Write more than that to an absolute path."
            )


@contextmanager
def workspace(trial: int, store: Store) -> Iterator[Workspace]:
    """Takes over the working directory and the output of this whole process."""
    with _scratch() as scratch:
        (folder := scratch / "files").mkdir()
        with _output_to(scratch / "output"), (scratch / "output").open("rb") as output, chdir(folder):
            space = Workspace(trial, store, folder, output)
            try:
                yield space
            finally:
                space.finish()


@contextmanager
def _scratch() -> Iterator[Path]:
    """A new folder, locked while in use. Those that killed workers have left are removed."""
    (root := private_temporary_folder() / "trials").mkdir(exist_ok=True)
    for other in root.glob("*.trial"):
        with suppress(Timeout), FileLock(other.with_suffix(".lock"), blocking=False):
            _remove(other)
    folder = root / f"{uuid.uuid4().hex}.trial"
    with FileLock(folder.with_suffix(".lock")):
        folder.mkdir()
        try:
            yield folder
        finally:
            _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):  # Windows keeps a file that is open.
        folder.with_suffix(".lock").unlink()


@contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """Sends all output to the file, that of logging handlers, native code and child processes too."""
    _flush()
    with path.open("ab") as file, ExitStack() as undo:
        for descriptor in (1, 2):
            original = os.dup(descriptor)
            undo.callback(os.close, original)
            undo.callback(os.dup2, original, descriptor)
            os.dup2(file.fileno(), descriptor)
        undo.callback(_flush)
        yield


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(ValueError, AttributeError):  # The function may have closed or replaced it.
            stream.flush()
