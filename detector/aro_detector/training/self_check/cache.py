"""The self-check's results, kept in the node cache."""

import hashlib
import logging
import shutil
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path

import msgspec
import psutil
import torch
from filelock import FileLock

import aro_detector
from aro_datasets.errors import MissingObjectError, UnusableGpuError
from aro_datasets.host.local_paths import lock_folder
from aro_datasets.storage.cache import cache_folder
from aro_datasets.storage.store import FolderStore
from aro_detector.config.modes import Mode
from aro_detector.device.gpu import installed_gpus, require_gpu, unusable
from aro_detector.families.architecture import Architecture
from aro_detector.training.self_check.checker import CheckResult, ModeChecker
from aro_detector.training.self_check.process import ProbeProcess

_INCONCLUSIVE_SECONDS = 24 * 3600
"""How long a result is kept that rests on a crash or a hang, whose cause may pass."""


def check_device(
    device: torch.device, architecture: Architecture, wished: Mode, anew: bool = False
) -> CheckResult:
    """Find the fastest mode up to `wished` that trains correctly. `anew` replaces what the cache holds."""
    architecture = architecture.checked
    key, plain = partial(_key, device, architecture), msgspec.structs.replace(wished, compiled=False)
    if device.type == "cpu" and not (anew or wished.compiled):
        return _read(key(plain)) or CheckResult(plain)  # It is what the other modes are compared with.
    with closing(ProbeProcess()) as process:
        checker = ModeChecker(device.type, architecture, process)
        try:
            result = _kept(key(plain), partial(checker.without_compiling, plain), anew, "Checking the device")
        except UnusableGpuError as error:
            if device.type == "cuda":
                require_gpu()  # If no kernel runs at all, it knows the wheel to install.
                raise unusable(str(error)) from error
            raise
        if wished.compiled and result.mode == plain:
            work = partial(checker.with_compiling, wished, result)
            result = _kept(key(wished, result), work, anew, "Checking compiled code, which takes minutes")
    return result


def _kept(key: str, check: Callable[[], CheckResult], anew: bool, announcement: str) -> CheckResult:
    """Read a result, or check and store it. Of processes that need it at once, one checks and the rest wait."""
    if not anew and (result := _read(key)):
        return result
    store = _store()
    store.root.mkdir(parents=True, exist_ok=True)
    with FileLock(lock_folder(store.root) / f".{key}.lock"):
        if anew:
            store.delete(key)
        if not (result := _read(key)):
            logging.getLogger(__name__).warning("%s. The answer is kept for this model.", announcement)
            result = check()
            store.write(key, msgspec.json.encode(result))
    return result


def _read(key: str) -> CheckResult | None:
    with suppress(msgspec.DecodeError, MissingObjectError):
        data, age = _store().read_with_age(key)
        result = msgspec.json.decode(data, type=CheckResult)
        # As of this process's start, so that a search keeps its mode.
        if result.conclusive or age - (time.time() - psutil.Process().create_time()) < _INCONCLUSIVE_SECONDS:
            return result
    return None


def _store() -> FolderStore:
    return FolderStore(cache_folder() / "checks")


def _key(device: torch.device, architecture: Architecture, wished: Mode, below: CheckResult | None = None) -> str:
    # Compiling fails without a C compiler, and is tried again once there is one.
    compilers = [shutil.which(name) for name in ("gcc", "g++", "clang")] if wished.compiled else None
    facts = _device_facts(device), str(torch.__version__), _our_code(), architecture, wished, compilers, below
    return f"{hashlib.sha256(msgspec.json.encode(facts)).hexdigest()}.json"


def _device_facts(device: torch.device) -> object:
    if device.type != "cuda":
        return torch.cpu.get_capabilities().get("cpu_name"), torch.backends.cpu.get_cpu_capability()
    drivers = [gpu.driver for gpu in installed_gpus()[:1]]
    return torch.cuda.get_device_name(device), drivers, torch.version.cuda


@cache
def _our_code() -> str:
    """Hash the whole package's source, on which a result depends too. Code that Ray ships has no version."""
    files = sorted(Path(aro_detector.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
