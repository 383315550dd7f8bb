"""The node cache: what a machine has fetched or decoded, checked on every use and held to a size limit."""

import hashlib
import os
import shutil
import stat
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path, PurePosixPath

import platformdirs
from filelock import FileLock, Timeout

from aro_datasets.environment import gibibytes
from aro_datasets.errors import DamagedObjectError, StoreError
from aro_datasets.store import FolderStore, Store

SIZE_FILE = ".bytes"
"""An entry that is a folder states its size here."""

_DEFAULT_LIMIT = 50 << 30
_TEMPORARY_NAMES = 16
_PATH_SETTINGS = (
    "ARO_CACHE_DIR",
    "AWS_CA_BUNDLE",
    "AWS_CONFIG_FILE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "CUDA_CACHE_PATH",
    "HF_HOME",
    "HF_HUB_CACHE",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
    "TORCH_HOME",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "XDG_CACHE_HOME",
)


def content_key(folder: str, data: bytes, suffix: str) -> str:
    return f"{folder}/{hashlib.sha256(data).hexdigest()}{suffix}"


def matches_key(key: str, data: bytes) -> bool:
    return hashlib.sha256(data).hexdigest() == PurePosixPath(key).stem


def cache_folder() -> Path:
    """ARO_CACHE_DIR, or the user's cache, or a private temporary folder where that cannot be written."""
    if chosen := _absolute_paths().get("ARO_CACHE_DIR"):
        return Path(chosen)
    with suppress(OSError, RuntimeError):  # The second: a user who has no home.
        folder = platformdirs.user_cache_path("aro-cluster").expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return _private_temporary_folder()


def absolute_path_settings() -> dict[str, str]:
    """Environment variables that give a process in another working directory the paths that this one uses."""
    return _absolute_paths() | {"ARO_CACHE_DIR": str(cache_folder())}


def _absolute_paths() -> dict[str, str]:
    given = {name: value for name in _PATH_SETTINGS if (value := os.environ.get(name))}
    return {name: os.path.abspath(os.path.expanduser(os.path.expandvars(value))) for name, value in given.items()}


# A cluster's worker imports this in the folder where its node was started, and Tune then moves it to a trial's.
os.environ.update(_absolute_paths())


def _private_temporary_folder() -> Path:
    """The same for all of a user's processes. A name that someone else has taken is passed over."""
    for attempt in range(_TEMPORARY_NAMES):
        folder = Path(tempfile.gettempdir(), f"aro-cluster-{os.getuid()}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
        found = folder.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
            return folder
    raise StoreError("Neither the home folder nor the temporary one can hold a private cache. Set ARO_CACHE_DIR.")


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
