"""The node cache: what a machine has fetched or decoded, checked on every use and held to a size limit."""

import hashlib
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path, PurePosixPath

import platformdirs
from filelock import FileLock, Timeout

from aro_datasets.environment import gibibytes
from aro_datasets.errors import DamagedObjectError
from aro_datasets.store import FolderStore, Store

SIZE_FILE = ".bytes"
"""An entry that is a folder states its size here."""

_DEFAULT_LIMIT = 50 << 30


def content_key(folder: str, data: bytes, suffix: str) -> str:
    return f"{folder}/{hashlib.sha256(data).hexdigest()}{suffix}"


def matches_key(key: str, data: bytes) -> bool:
    return hashlib.sha256(data).hexdigest() == PurePosixPath(key).stem


def cache_folder() -> Path:
    return Path(os.environ.get("ARO_CACHE_DIR") or platformdirs.user_cache_dir("aro-cluster"))


class CacheEntry:
    """A file's place in the cache. Whoever reads or writes it holds `lock`."""

    def __init__(self, name: str) -> None:
        self.path = _objects_folder() / name
        self.lock = FileLock(self.path.with_name(f".{name}.lock"))

    def lease(self) -> FileLock:
        """Keeps the file from eviction until the result is dropped or the process ends. Needs `lock`."""
        lease = FileLock(self.path.with_name(f".{self.path.name}.{uuid.uuid4().hex}.lease"), thread_local=False)
        lease.acquire()
        self._drop_stale_leases()
        return lease

    def evict(self) -> bool:
        """False if it is in use."""
        with suppress(Timeout), self.lock.acquire(blocking=False):
            if not self._drop_stale_leases():
                shutil.rmtree(self.path) if self.path.is_dir() else self.path.unlink(missing_ok=True)
                return True
        return False

    def _drop_stale_leases(self) -> int:
        """Returns how many are still held."""
        held = 0
        for file in self.path.parent.glob(f".{self.path.name}.*.lease"):
            try:
                FileLock(file).acquire(blocking=False).lock.release()
                file.unlink(missing_ok=True)
            except Timeout:
                held += 1
        return held


def make_room(size: int) -> None:
    """Evict what was used longest ago until `size` more bytes fit. What is in use stays, even past the limit."""
    files = []
    for path in _objects_folder().glob("[!.]*"):
        with suppress(FileNotFoundError):  # Another process is evicting too.
            files.append((path.stat().st_mtime, _size(path), path.name))
    excess = size + sum(held for _, held, _ in files) - gibibytes("ARO_CACHE_LIMIT", _DEFAULT_LIMIT)
    for _, held, name in sorted(files):
        if excess > 0 and CacheEntry(name).evict():
            excess -= held


def _size(path: Path) -> int:
    if not path.is_dir():
        return path.stat().st_size
    try:
        return int((path / SIZE_FILE).read_bytes())
    except (OSError, ValueError):  # It is being filled, or that was interrupted.
        return sum(file.stat().st_size for file in path.rglob("*"))


def fetch(store: Store, key: str) -> bytes:
    """The object at a `content_key`. A damaged copy in the cache is fetched again."""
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
