"""Writes a command's results without harm to the user's files."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from aro_datasets.errors import AroError
from aro_datasets.storage.markers import marker_line, marker_of, stamp_of, written_by
from aro_datasets.storage.store import FolderStore


def write_named_file(path: Path, data: bytes) -> None:
    """Writes a file that the user named: a plain one whole or not at all, and into a link, device or pipe."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        path.write_bytes(data)
    else:
        FolderStore(path.parent).write(path.name, data)


class OutputFolder:
    """A folder for one command's files. They replace all that it wrote there before, and nothing else.

    Unless it is `shared`, it must be new, empty, or filled by the same command. Leaving a `with` block records
    the files' state, by which the next run knows those that the user has edited.
    """

    def __init__(self, root: Path, command: str, inputs: Iterable[Path] = (), shared: bool = False) -> None:
        self.root, self._marker = root, marker_of(root, command)
        if not (shared or self._marker.exists()) and any(root.glob("[!.]*")):
            raise AroError(f"{root} holds other files. Give a new or empty folder.")
        written = {root / name: stamp for name, stamp in written_by(command, root).items()}
        self._earlier = {path for path in written if os.path.lexists(path)}
        for path in sorted(self._earlier):
            if path.is_symlink() or path.is_dir() or written[path] not in (None, stamp_of(path)):
                raise AroError(f"{path} has changed since aro wrote there. Move it away, or give another folder.")
        if replaced := {path.resolve() for path in self._earlier}:
            for path in inputs:
                if path.resolve() in replaced:
                    raise AroError(f"{path} is an input, and would be replaced. Give another folder than {root}.")
        self._placed: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._placed:
            names = [name for name in self._placed.values() if (self.root / name).exists()]
            lines = [marker_line(name, stamp_of(self.root / name)) for name in names]
            FolderStore(self.root).write(self._marker.name, "".join(["\n", *lines]).encode())

    def refuse_taken(self, paths: Iterable[Path]) -> None:
        """Raises if one of them is the user's."""
        for path in paths:
            if os.path.lexists(path) and path not in self._earlier:
                raise AroError(f"{path} is not a file that aro wrote. Move it away, or give another folder.")

    def place(self, name: str, suffix: str = "") -> Path:
        """Records and returns a free path for a new file. It gains `suffix` unless it has it."""
        if not self._placed:
            self._clear()
        path = self.root / (name if name.lower().endswith(suffix) else name + suffix)
        while str(path).lower() in self._placed or os.path.lexists(path):
            path = path.with_stem(path.stem + "_")
        name = self._placed[str(path).lower()] = path.relative_to(self.root).as_posix()
        with self._marker.open("a") as marker:
            marker.write(marker_line(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def image_place(self, name: str) -> Path:
        """As `place`, with a suffix that OpenCV can write."""
        return self.place(name, ".jpg" if name.lower().endswith(".jfif") else "")

    def _clear(self) -> None:
        """Deletes the earlier files. It waits for the first write, so that an early failure costs no results."""
        for path in self._earlier:
            path.unlink(missing_ok=True)
        folders = {folder for path in self._earlier for folder in path.relative_to(self.root).parents[:-1]}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # It holds something of the user's.
                (self.root / folder).rmdir()
        FolderStore(self.root).write(self._marker.name, b"\n")  # An empty one would pass for 0.3.0's.
