"""Paths that mean the same to all of a user's processes on one machine."""

import errno
import hashlib
import os
import stat
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from aro_datasets.errors import StoreError

UNSUPPORTED = (errno.ENOSYS, errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK)
"""How file systems say that they lack a call."""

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


def absolute_paths() -> dict[str, str]:
    """Returns the environment's paths that we or our libraries read, made absolute."""
    # Path.expanduser would raise for a user who has no home.
    return {
        name: str(Path(os.path.expanduser(os.path.expandvars(value))).absolute())  # noqa: PTH111
        for name in _PATH_SETTINGS
        if (value := os.environ.get(name))
    }


def private_temporary_folder() -> Path:
    """Finds or makes a lasting folder that only this user can enter. Names that others took are passed over."""
    if sys.platform == "win32":  # Each user has a temporary folder of their own.
        (folder := Path(tempfile.gettempdir(), "aro-cluster")).mkdir(exist_ok=True)
        return folder
    for attempt in range(_TEMPORARY_NAMES):
        folder = Path(tempfile.gettempdir(), f"aro-cluster-{os.getuid()}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
        found = folder.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
            return folder
    raise StoreError(f"No private folder can be made in {tempfile.gettempdir()}. Set TMPDIR to a local disk.")


@cache
def lock_folder(folder: Path) -> Path:
    """Returns where an existing folder's lock files go: in it, or on this machine if it cannot hold locks."""
    if sys.platform == "win32":
        return folder
    import fcntl

    with tempfile.TemporaryFile(dir=folder, prefix=".") as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            return private_temporary_folder() / "locks" / hashlib.sha256(bytes(folder.resolve())).hexdigest()
    return folder
