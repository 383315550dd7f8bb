"""Keys and bytes, in a folder or under an S3 prefix. Every write is all or nothing."""

import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from aro_datasets.errors import AroError, MissingObjectError, StoreError


class Store(ABC):
    location: str
    """Absolute, so that it means the same to every process."""

    @abstractmethod
    def read(self, key: str) -> bytes:
        """Raises MissingObjectError when there is no such key."""

    @abstractmethod
    def write(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write unless the key exists. Of several racing callers, exactly one gets True."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """A missing key is no error."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """The sorted names directly in `folder`, of objects and of subfolders."""

    def read_optional(self, key: str) -> bytes | None:
        try:
            return self.read(key)
        except MissingObjectError:
            return None

    def holds(self, key: str, data: bytes) -> bool:
        return self.read_optional(key) == data

    def stop_waiting(self) -> None:  # noqa: B027
        """From now on an outage is an error at once, in every thread."""

    def locate(self, key: str) -> str:
        return f"{self.location}/{key}"


class FolderStore(Store):
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self.location = str(self.root)

    def read(self, key: str) -> bytes:
        with self._explained(key):
            try:
                return (self.root / key).read_bytes()
            except (FileNotFoundError, NotADirectoryError) as error:
                raise MissingObjectError(f"{self.locate(key)} does not exist.") from error

    def write(self, key: str, data: bytes) -> None:
        with self._staged(key, data) as staged:
            staged.replace(self.root / key)

    def create(self, key: str, data: bytes) -> bool:
        with self._staged(key, data) as staged:
            try:
                # Unlike O_EXCL, a link never shows a half-written file.
                os.link(staged, self.root / key)
            except FileExistsError:
                return False
        return True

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
    def _staged(self, key: str, data: bytes) -> Iterator[Path]:
        staged = (self.root / key).with_name(f".{uuid.uuid4().hex}.tmp")
        with self._explained(key):
            staged.parent.mkdir(parents=True, exist_ok=True)
            try:
                with staged.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                yield staged
            finally:
                staged.unlink(missing_ok=True)

    @contextmanager
    def _explained(self, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"{self.locate(key)}: {error.strerror}.") from error


def is_remote(location: str) -> bool:
    return "://" in location


def open_store(location: str, known: bool = False) -> Store:
    """`known` says that the server has been reached before, so that silence is an outage."""
    if not is_remote(location):
        return FolderStore(Path(location))
    scheme, _, rest = location.partition("://")
    if scheme.lower() != "s3":
        raise AroError(
            f"{scheme}:// locations are not supported. Give a folder or s3://bucket/prefix; "
            "AWS_ENDPOINT_URL selects a server other than AWS."
        )
    from aro_datasets.s3 import S3Store  # Local work needs no boto3.

    bucket, _, prefix = rest.partition("/")
    return S3Store(bucket, prefix, known)


@cache
def worker_store(location: str) -> Store:
    """For a worker, which keeps its connections between trials."""
    return open_store(location, known=True)


def read_location(location: str) -> bytes:
    """One file or S3 object."""
    folder, name = location.rsplit("/", 1) if is_remote(location) else os.path.split(location)
    return open_store(folder).read(name)
