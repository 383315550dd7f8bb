"""The node cache: what a machine has fetched or decoded, checked for damage and held to a size limit."""

import hashlib
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec
import platformdirs
from filelock import FileLock, Timeout

from aro_datasets.errors import DamagedObjectError
from aro_datasets.host.environment import gibibytes
from aro_datasets.host.local_paths import absolute_paths, lock_folder, private_temporary_folder
from aro_datasets.storage.store import FolderStore, Store

SIZE_FILE = ".bytes"
"""An entry that is a folder states its size here."""
CACHED_YOLO_NAME = re.compile(r"[0-9a-f]{64}\.yolo\d+")

_FILE_NAME = re.compile(r"[0-9a-f]{64}(\.(parquet|pt|ya?ml|zip)|-\d+\.decoded\d+)")
_DEFAULT_LIMIT = 50 << 30
_TRUSTED_SECONDS = 24 * 3600
_COARSEST_FILE_TIME = 2
"""FAT's, in seconds."""

# A cluster's worker imports this in the folder where its node was started, and Tune then moves it to a trial's.
os.environ.update(absolute_paths())


def content_key(folder: str, data: bytes, suffix: str) -> str:
    """Names an object by the SHA-256 of its bytes."""
    return f"{folder}/{hashlib.sha256(data).hexdigest()}{suffix}"


def matches_key(key: str, data: bytes) -> bool:
    return hashlib.sha256(data).hexdigest() == PurePosixPath(key).stem


def cache_folder() -> Path:
    """Returns ARO_CACHE_DIR, or the user's cache, or a private temporary folder if that cannot be written."""
    if chosen := absolute_paths().get("ARO_CACHE_DIR"):
        return Path(chosen)
    with suppress(OSError, RuntimeError):  # The second: a user who has no home.
        folder = platformdirs.user_cache_path("aro-cluster").expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return private_temporary_folder()


def absolute_path_settings() -> dict[str, str]:
    """Returns the variables that give a process in another working directory the paths that this one uses."""
    return absolute_paths() | {"ARO_CACHE_DIR": str(cache_folder())}


class _Check(msgspec.Struct):
    """When an entry was last read in full, and what its files looked like."""

    signature: str
    time: float
    booted: dict[str, float]
    """For each machine that has read it. A shared home gives several one cache."""


class CacheEntry:
    """A file's place in the cache. Whoever writes it, or reads it without a lease, holds `lock`."""

    def __init__(self, name: str) -> None:
        self.path = _objects_folder() / name
        self._locks = lock_folder(self.path.parent)
        self.lock = FileLock(self._locks / f".{name}.lock")
        self._check_file = self.path.with_name(f".{name}.checked")

    def lease(self) -> FileLock:
        """Keeps the file from eviction until the result is dropped or the process ends. Needs `lock`."""
        lease = FileLock(self._locks / f".{self.path.name}.{uuid.uuid4().hex}.lease", thread_local=False)
        lease.acquire()
        self._drop_stale_leases()
        return lease

    def prepare(
        self, files: Callable[[], list[Path]], is_sound: Callable[[], bool], make: Callable[[], None]
    ) -> FileLock:
        """Makes the entry unless it is sound, and returns a lease on it.

        `is_sound` reads it all, so it is called only if `files` have changed, after a restart, and once a day.
        """
        with self.lock:
            lease = self.lease()
        if not self._is_as_checked(files):
            with self.lock:
                if not self._is_as_checked(files):  # Whoever held the lock may have made it.
                    before = self._standing_check(files)
                    self._check_file.unlink(missing_ok=True)
                    if not is_sound():
                        make()
                    self._record_check(files(), before)
        self._check_file.touch()
        return lease

    def last_used(self) -> float:
        return (self._check_file if self._check_file.exists() else self.path).stat().st_mtime

    def evict(self) -> bool:
        """Deletes the entry, or returns False if it is in use."""
        with suppress(Timeout), self.lock.acquire(blocking=False):
            if not self._drop_stale_leases():
                self._check_file.unlink(missing_ok=True)
                shutil.rmtree(self.path) if self.path.is_dir() else self.path.unlink(missing_ok=True)
                return True
        return False

    def _is_as_checked(self, files: Callable[[], list[Path]]) -> bool:
        check = self._standing_check(files)
        # A power cut can lose a file's content and keep its size and times.
        return check is not None and abs(_booted() - check.booted.get(socket.gethostname(), 0)) < 1

    def _standing_check(self, files: Callable[[], list[Path]]) -> _Check | None:
        """Returns the last check, unless it is old or the files have changed."""
        try:
            check = msgspec.json.decode(self._check_file.read_bytes(), type=_Check)
            holds = time.time() - check.time < _TRUSTED_SECONDS and check.signature == _signature(files())
        except (OSError, msgspec.DecodeError):
            return None
        return check if holds else None

    def _record_check(self, files: list[Path], before: _Check | None) -> None:
        earlier = time.time() - 2 * _COARSEST_FILE_TIME
        for file in files:
            with suppress(OSError):  # Backdated, so that a change in the same tick of the clock shows too.
                if file.stat().st_mtime > earlier:
                    os.utime(file, (earlier, earlier))
        booted = (before.booted if before else {}) | {socket.gethostname(): _booted()}
        self._check_file.write_bytes(msgspec.json.encode(_Check(_signature(files), time.time(), booted)))

    def _drop_stale_leases(self) -> int:
        """Deletes the leases that nobody holds, and returns how many are left."""
        held = 0
        for file in self._locks.glob(f".{self.path.name}.*.lease"):
            try:
                FileLock(file).acquire(blocking=False).lock.release()
                file.unlink(missing_ok=True)
            except Timeout:
                held += 1
        return held


def _signature(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        found = file.stat()
        digest.update(repr((file.name, found.st_size, found.st_mtime_ns, found.st_ctime_ns)).encode())
    return digest.hexdigest()


def _booted() -> float:
    return time.time() - time.monotonic()


def make_room(size: int) -> None:
    """Evict what was used longest ago until `size` more bytes fit. What is in use stays, even past the limit."""
    files = []
    for path in filter(_is_entry, _objects_folder().iterdir()):
        with suppress(FileNotFoundError):  # Another process is evicting too.
            files.append((CacheEntry(path.name).last_used(), _size(path), path.name))
    excess = size + sum(held for _, held, _ in files) - gibibytes("ARO_CACHE_LIMIT", _DEFAULT_LIMIT)
    for _, held, name in sorted(files):
        if excess > 0 and CacheEntry(name).evict():
            excess -= held


def _is_entry(path: Path) -> bool:
    """Whether we made this. ARO_CACHE_DIR may be a folder where the user keeps other things."""
    return bool((CACHED_YOLO_NAME if path.is_dir() else _FILE_NAME).fullmatch(path.name)) and not path.is_symlink()


def _size(path: Path) -> int:
    if not path.is_dir():
        return path.stat().st_size
    try:
        return int((path / SIZE_FILE).read_bytes())
    except (OSError, ValueError):  # It is being filled, or that was interrupted.
        return sum(file.stat().st_size for file in path.rglob("*"))


def fetch(store: Store, key: str) -> bytes:
    """Reads the object at a `content_key` through the cache. A damaged copy there is fetched again."""
    entry = CacheEntry(PurePosixPath(key).name)
    cache = FolderStore(entry.path.parent)
    with entry.lock:
        data = cache.read_optional(entry.path.name)
        if data is None or not matches_key(key, data):
            data = store.read_optional(key)
            if data is None or not matches_key(key, data):
                raise DamagedObjectError(store.location, key, missing=data is None)
            make_room(len(data))
            cache.write(entry.path.name, data)
        entry.path.touch()
    return data


def restore(store: Store, key: str) -> bool:
    """Write the cache's copy back to the store. False if this machine has no sound one."""
    data = FolderStore(_objects_folder()).read_optional(PurePosixPath(key).name)
    if data is None or not matches_key(key, data):
        return False
    store.write(key, data)
    return True


def publish(store: Store, folder: str, data: bytes, suffix: str) -> str:
    """Store `data` under its content key, unless a sound copy is there already."""
    key = content_key(folder, data, suffix)
    if not store.holds(key, data):
        store.write(key, data)
    return key


def _objects_folder() -> Path:
    folder = cache_folder() / "objects"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
