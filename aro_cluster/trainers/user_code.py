"""Archives and loads a user's training function. The run keeps its source, so any machine has the same code."""

import ast
import importlib
import io
import sys
import sysconfig
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from aro_datasets.errors import AroError

_LIBRARY_FOLDERS = ("site-packages", "dist-packages")


def name_of(function: Callable[..., Any]) -> str:
    """The function's name, as MODULE:FUNCTION."""
    module = sys.modules[function.__module__]
    file = getattr(module, "__file__", None)
    if not file or getattr(module, getattr(function, "__name__", ""), None) is not function:
        raise AroError("Workers import the training function, so define it at the top level of a .py file.")
    name = module.__spec__.name if module.__spec__ else Path(file).stem
    sys.modules.setdefault(name, module)  # A script must not run a second time.
    return f"{name}:{function.__name__}"


def load(trainer: str, first_place: str) -> Callable[..., Any]:
    """Imports MODULE:FUNCTION, looking in the folder or archive `first_place` first."""
    if first_place not in sys.path:
        sys.path.insert(0, first_place)
        importlib.invalidate_caches()
    try:
        module, _, name = trainer.partition(":")
        function = getattr(importlib.import_module(module), name)
    except SystemExit as error:
        raise AroError(
            f"--trainer {trainer} cannot be imported: it calls sys.exit({error.code!r}) on import, as a script "
            'that reads its arguments does. Put that code under `if __name__ == "__main__":`.'
        ) from error
    except Exception as error:
        raise AroError(f"--trainer {trainer} cannot be imported: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise AroError(f"--trainer {trainer} is not a function.")
    return function


def archive_of(trainer: str) -> bytes:
    """A zip of its module and of the modules beside it that this imports. An installed package is left out."""
    load(trainer, str(Path.cwd()))
    name = trainer.partition(":")[0]
    file = Path(sys.modules[name].__file__ or "").absolute()
    root = file.parents[name.count(".") + (file.stem == "__init__")]
    installed = root.name in _LIBRARY_FOLDERS or root == Path(sysconfig.get_path("stdlib"))
    files: set[Path] = set()
    pending = [] if installed else [name]
    while pending:
        for found in set(_files_of(pending.pop(), root)) - files:
            files.add(found)
            pending += _imports(found, root)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        # Entries for folders make namespace packages importable. No entry has a date, so equal code is equal.
        for folder in sorted({folder for each in files for folder in each.relative_to(root).parents[:-1]}):
            archive.writestr(zipfile.ZipInfo(f"{folder.as_posix()}/"), b"")
        for each in sorted(files):
            archive.writestr(zipfile.ZipInfo(each.relative_to(root).as_posix()), each.read_bytes())
    return buffer.getvalue()


def changed_files(before: bytes, now: bytes) -> list[str]:
    old, new = (
        {(each.filename, each.CRC) for each in zipfile.ZipFile(io.BytesIO(data)).infolist()}
        for data in (before, now)
    )
    return sorted({name for name, _ in old ^ new})


def _files_of(module: str, root: Path) -> Iterator[Path]:
    """The module's file and its packages' `__init__.py`. aro itself reaches the workers by another way."""
    parts = module.split(".")
    for depth in range(1, len(parts) + 1) if parts[0] != "aro_cluster" else ():
        place = root.joinpath(*parts[:depth])
        yield from (file for file in (place / "__init__.py", Path(f"{place}.py")) if file.is_file())


def _imports(file: Path, root: Path) -> Iterator[str]:
    """The names that the file imports, inside functions too."""
    try:
        tree = ast.parse(file.read_bytes(), str(file))
    except SyntaxError as error:
        raise AroError(f"{file}:{error.lineno}: {error.msg}.") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = file.relative_to(root).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names)
