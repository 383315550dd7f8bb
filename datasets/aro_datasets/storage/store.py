"""Keys and bytes, in a folder or under an S3 prefix. Every write is all or nothing."""

import os
import random
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from aro_datasets.errors import AroError, MissingObjectError, StoreError
from aro_datasets.host.local_paths import UNSUPPORTED

_CLAIMS_FOLDER = ".claims"
_LONGEST_PAUSE = 1.0


class Store(ABC):
    """Objects of bytes, under keys such as `journal/00000001.json`."""

    location: str
    """Absolute, so that it means the same to every process."""

    @abstractmethod
    def read(self, key: str) -> bytes:
        """Reads an object. Raises MissingObjectError when there is no such key."""

    @abstractmethod
    def read_from(self, key: str, start: int) -> bytes:
        """Reads what follows the first `start` bytes, which the object is known to have."""

    @abstractmethod
    def read_with_age(self, key: str) -> tuple[bytes, float]:
        """Reads an object and its age in seconds, by the store's clock, on which all machines agree."""

    @abstractmethod
    def write(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write unless the key exists. Of several racing callers, exactly one gets True."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Deletes an object, if it exists."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """Lists the names directly in `folder`, of objects and of subfolders, in sorted order."""

    def read_optional(self, key: str) -> bytes | None:
        try:
            return self.read(key)
        except MissingObjectError:
            return None

    def holds(self, key: str, data: bytes) -> bool:
        """Whether the object exists and has exactly these bytes."""
        return self.read_optional(key) == data

    def read_recent(self, key: str, seconds: float) -> bytes | None:
        """Reads an object, or returns None unless it was written in the last `seconds`."""
        try:
            data, age = self.read_with_age(key)
        except MissingObjectError:
            return None
        return data if age < seconds else None

    def check_create(self, folder: str) -> None:  # noqa: B027
        """Raises unless `create` keeps its promise here. It may try that out in `folder`."""

    def stop_waiting(self) -> None:  # noqa: B027
        """Makes an outage an error at once from now on, in every thread."""

    def locate(self, key: str) -> str:
        return f"{self.location}/{key}"


class FolderStore(Store):
    """A store in a folder. Each object is written under a temporary name, and then moved into place."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self.location = str(self.root)

    def read(self, key: str) -> bytes:
        return self.read_from(key, 0)

    def read_from(self, key: str, start: int) -> bytes:
        with self._opened(key) as file:
            if start:  # A pipe can be read, but not sought.
                file.seek(start)
            return file.read()

    def read_with_age(self, key: str) -> tuple[bytes, float]:
        with self._opened(key) as file:
            return file.read(), _time_in((self.root / key).parent) - os.fstat(file.fileno()).st_mtime

    def write(self, key: str, data: bytes) -> None:
        with self._staged(key, data) as staged:
            staged.replace(self.root / key)

    def create(self, key: str, data: bytes) -> bool:
        pause = 0.01
        while True:
            with self._staged(key, data) as staged:
                created = _move_unless_taken(staged, self.root / key)
            if created is not None:
                return created
            time.sleep(random.uniform(0, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def delete(self, key: str) -> None:
        with self._explained(key):
            (self.root / key).unlink(missing_ok=True)

    def names(self, folder: str = "") -> list[str]:
        with self._explained(folder):
            try:
                return sorted(path.name for path in (self.root / folder).iterdir() if path.name[0] != ".")
            except FileNotFoundError:
                return []

    @contextmanager
    def _opened(self, key: str) -> Iterator[BinaryIO]:
        with self._explained(key):
            try:
                with (self.root / key).open("rb") as file:
                    yield file
            except (FileNotFoundError, NotADirectoryError) as error:
                raise MissingObjectError(f"{self.locate(key)} does not exist.") from error

    @contextmanager
    def _staged(self, key: str, data: bytes) -> Iterator[Path]:
        staged = (self.root / key).with_name(f".{uuid.uuid4().hex}.tmp")
        with self._explained(key):
            staged.parent.mkdir(parents=True, exist_ok=True)
            try:
                with staged.open("wb") as file:
                    file.write(data)
                    file.flush()
                    _sync(file)
                yield staged
            finally:
                staged.unlink(missing_ok=True)

    @contextmanager
    def _explained(self, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"{self.locate(key)}: {error.strerror}.") from error


def _sync(file: BinaryIO) -> None:
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def _time_in(folder: Path) -> float:
    """Returns the time by the clock that dates the folder's files, which on a network is the server's."""
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".") as probe:
            return os.fstat(probe.fileno()).st_mtime
    except OSError:  # One who may only read has only their own clock.
        return time.time()


def _move_unless_taken(staged: Path, target: Path) -> bool | None:
    """Returns whether `staged` became `target`, or None to try again. Unlike O_EXCL, it shows no half file."""
    try:
        os.link(staged, target)
    except FileExistsError:
        return False
    except OSError:  # File systems refuse links with many errors. A real fault comes again below.
        return _claim_and_rename(staged, target)
    return True


def _claim_and_rename(staged: Path, target: Path) -> bool | None:
    """Does `_move_unless_taken` without hard links.

    Each racer shows its file as a claim, deletes all other claims, and renames its own if the name is free. Of any
    two, the later to show its claim deletes the other's before it looks at the name, so only one wins. It takes no
    lock, so a racer that is killed holds up nobody.
    """
    claims = target.with_name(_CLAIMS_FOLDER)
    claims.mkdir(exist_ok=True)
    ours = staged.rename(claims / f"{target.name}{staged.stem}")
    for claim in claims.iterdir():
        if claim.stem == target.name and claim != ours:
            claim.unlink(missing_ok=True)
    if target.exists():
        ours.unlink(missing_ok=True)
        return False
    with suppress(FileNotFoundError):
        ours.rename(target)
        return True
    return None


def is_remote(location: str) -> bool:
    return "://" in location


def open_store(location: str, known: bool = False) -> Store:
    """Opens a folder or an S3 prefix. If the server is `known` to have answered, silence is an outage."""
    if not is_remote(location):
        return FolderStore(Path(location))
    scheme, _, rest = location.partition("://")
    if scheme.lower() != "s3":
        raise AroError(
            f"{scheme}:// locations are not supported. Give a folder or s3://bucket/prefix; "
            "AWS_ENDPOINT_URL selects a server other than AWS."
        )
    from aro_datasets.storage.s3 import S3Store  # Local work needs no boto3.

    bucket, _, prefix = rest.partition("/")
    return S3Store(bucket, prefix, known)


@cache
def worker_store(location: str) -> Store:
    """Opens a store once for a worker, which keeps its connections between trials."""
    return open_store(location, known=True)


def read_location(location: str) -> bytes:
    """Reads one file or S3 object."""
    folder, name = location.rsplit("/", 1) if is_remote(location) else os.path.split(location)
    return open_store(folder).read(name)
