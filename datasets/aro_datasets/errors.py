"""Errors that the user can act on. The command line prints them without a traceback."""

import difflib
import importlib
from collections.abc import Collection, Iterable
from typing import Any


class AroError(Exception):
    """An error whose message names a cause and, where there is one, the remedy."""


class UnusableGpuError(AroError):
    """The GPU that was to train cannot. It says nothing about a trial."""


class StoreError(AroError):
    """A folder or bucket could not be read or written."""


class MissingObjectError(StoreError):
    """The store answered, and holds no such key."""


class DamagedObjectError(StoreError):
    """An object that is named by its content has other content, or is gone."""

    def __init__(self, location: str, key: str, missing: bool) -> None:
        super().__init__(location, key, missing)
        self.location, self.key, self._missing = location, key, missing

    def __str__(self) -> str:
        fault = "does not exist" if self._missing else "is damaged: its checksum is not the one in its name"
        return f"{self.location}/{self.key} {fault}. Repeat the command that wrote it."


def listed(heading: str, items: Iterable[str]) -> str:
    """Builds a message with each item indented on a line of its own."""
    return "\n  ".join([heading, *items])


def refuse_unknown(names: Iterable[object], known: Collection[str], kind: str, more: str = "") -> None:
    """Raise for the first of `names` that is not known, offering the nearest that is."""
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.4)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise AroError(f"Unknown {kind} {name!r}.{hint} Known: {', '.join(known)}. {more}".rstrip())


def refuse_newer(found: int, supported: int, what: str) -> None:
    """Raises if a stored format's version is newer than this release reads."""
    if found > supported:
        raise AroError(
            f"{what} has format version {found}, and this release reads up to {supported}. Upgrade aro-cluster."
        )


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    """Imports an optional package, or raises with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error.name, extra, needed_by) from error


def missing_extra(package: str | None, extra: str, needed_by: str) -> AroError:
    return AroError(
        f"{needed_by} needs the {package} package. In a clone of aro-cluster, run: pip install '.[{extra}]'"
    )
