"""The self-check's verdicts, kept in the node cache."""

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

from aro_datasets.errors import MissingObjectError, UnusableGpuError
from aro_datasets.host.local_paths import lock_folder
from aro_datasets.storage.cache import cache_folder
from aro_datasets.storage.store import FolderStore
from aro_detector.config.architecture import Architecture
from aro_detector.config.modes import Mode
from aro_detector.device.gpu import installed_gpus, require_gpu, unusable
from aro_detector.engine.self_check.ladder import Ladder, Verdict
from aro_detector.engine.self_check.process import ProbeProcess

_UNSURE_SECONDS = 24 * 3600
"""How long a verdict is kept that rests on a crash or a hang, whose cause may pass."""


def checked(device: torch.device, architecture: Architecture, wished: Mode, anew: bool = False) -> Verdict:
    """The fastest mode up to `wished` that trains correctly. `anew` replaces what the cache holds."""
    key, plain = partial(_key, device, architecture), msgspec.structs.replace(wished, compiled=False)
    if device.type == "cpu" and not (anew or wished.compiled):
        return _read(key(plain)) or Verdict(plain)  # It is what the other modes are compared with.
    with closing(ProbeProcess()) as process:
        ladder = Ladder(device.type, architecture, process)
        try:
            verdict = _kept(key(plain), partial(ladder.without_compiling, plain), anew, "Checking the device")
        except UnusableGpuError as error:
            if device.type == "cuda":
                require_gpu()  # If no kernel runs at all, it knows the wheel to install.
                raise unusable(str(error)) from error
            raise
        if wished.compiled and verdict.mode == plain:
            work = partial(ladder.with_compiling, wished, verdict)
            verdict = _kept(key(wished, verdict), work, anew, "Checking compiled code, which takes minutes")
    return verdict


def _kept(key: str, check: Callable[[], Verdict], anew: bool, announcement: str) -> Verdict:
    """Of the processes that need a verdict at once, one checks and the others wait."""
    if not anew and (verdict := _read(key)):
        return verdict
    store = _store()
    store.root.mkdir(parents=True, exist_ok=True)
    with FileLock(lock_folder(store.root) / f".{key}.lock"):
        if anew:
            store.delete(key)
        if not (verdict := _read(key)):
            logging.getLogger(__name__).warning("%s. The answer is kept for this model.", announcement)
            verdict = check()
            store.write(key, msgspec.json.encode(verdict))
    return verdict


def _read(key: str) -> Verdict | None:
    with suppress(msgspec.DecodeError, MissingObjectError):
        data, age = _store().read_with_age(key)
        verdict = msgspec.json.decode(data, type=Verdict)
        # As of this process's start, so that a search keeps its mode.
        if verdict.sure or age - (time.time() - psutil.Process().create_time()) < _UNSURE_SECONDS:
            return verdict
    return None


def _store() -> FolderStore:
    return FolderStore(cache_folder() / "checks")


def _key(device: torch.device, architecture: Architecture, wished: Mode, below: Verdict | None = None) -> str:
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
    """A verdict is about our step too. Code that Ray ships has no version of its own."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
