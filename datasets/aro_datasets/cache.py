"""The node cache: each content-addressed object is fetched once a machine, and checked on every use."""

import hashlib
import os
from pathlib import Path, PurePosixPath

import platformdirs
from filelock import FileLock

from aro_datasets.errors import StoreError
from aro_datasets.store import FolderStore, Store


def content_key(folder: str, data: bytes, suffix: str) -> str:
    return f"{folder}/{hashlib.sha256(data).hexdigest()}{suffix}"


def matches_key(key: str, data: bytes) -> bool:
    return hashlib.sha256(data).hexdigest() == PurePosixPath(key).stem


def cache_folder() -> Path:
    return Path(os.environ.get("ARO_CACHE_DIR") or platformdirs.user_cache_dir("aro-cluster"))


def fetch(store: Store, key: str) -> bytes:
    """The object at a `content_key`. A damaged copy in the cache is fetched again."""
    cache = FolderStore(cache_folder() / "objects")
    cache.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    name = PurePosixPath(key).name
    with FileLock(cache.root / f".{name}.lock"):
        data = cache.read_optional(name)
        if data is None or not matches_key(key, data):
            data = store.read(key)
            if not matches_key(key, data):
                raise StoreError(
                    f"{store.locate(key)} is damaged: its checksum is not the one in its name. "
                    "Repeat the command that wrote it."
                )
            cache.write(name, data)
    return data


def publish(store: Store, folder: str, data: bytes, suffix: str) -> str:
    """Store `data` under its content key, unless a sound copy is there already."""
    key = content_key(folder, data, suffix)
    if store.read_optional(key) != data:
        store.write(key, data)
    return key
