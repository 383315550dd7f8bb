"""The cores, memory and GPUs that this process is allowed, which may be far less than its machine has."""

import itertools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_PROC = Path("/proc/self")
# Each kind of cgroup's names for its limits, for its use, and for the part of that which is only the file cache.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
_MEMORY_USES = {
    "memory.current": ("active_file", "inactive_file"),
    "memory.usage_in_bytes": ("total_active_file", "total_inactive_file"),
}


def cores() -> int:
    """Returns the fewest cores that CPU affinity, any cgroup's quota and a Slurm allocation allow."""
    pinned = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_quota(group) for group in _cgroups("cpu")]
    return max(1, int(min(pinned, _slurm("CPUS_ON_NODE"), *quotas)))


def visible_gpus() -> list[str] | None:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES names, or None if it is not set, which allows all."""
    if (value := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    # CUDA reads the list up to the first entry that is no GPU, such as -1 or Slurm's NoDevFiles.
    names = (each.strip() for each in value.split(","))
    return list(itertools.takewhile(lambda name: name.isdecimal() or name.startswith(("GPU-", "MIG-")), names))


def total_memory() -> int:
    """Returns the fewest bytes that the machine, any cgroup and a Slurm allocation allow."""
    limits = [_memory_limit(group) for group in _cgroups("memory")]
    return int(min(psutil.virtual_memory().total, _slurm_memory(), *limits))


def available_memory() -> int:
    """Returns the bytes of `total_memory` that can still be taken."""
    left = [_memory_limit(group) - _memory_use(group) for group in _cgroups("memory")]
    if math.isfinite(allocated := _slurm_memory()):
        left.append(allocated - _session_memory())
    return max(0, int(min([psutil.virtual_memory().available, *left])))


def limit_thread_pools() -> None:
    """Holds OpenCV's, Arrow's and BLAS's threads to `cores`. None of them sees every kind of limit."""
    allowed = int(min(cores(), _limit(os.environ.get("OMP_NUM_THREADS", ""))))  # Ray sets it to a trial's share.
    if allowed == os.cpu_count():
        return
    import cv2
    import pyarrow
    from threadpoolctl import ThreadpoolController

    cv2.setNumThreads(min(cv2.getNumThreads(), allowed))
    pyarrow.set_cpu_count(min(pyarrow.cpu_count(), allowed))
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        library.set_num_threads(min(library.num_threads, allowed))


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and of all above it, in versions 1 and 2."""
    memberships = [line.split(":", 2) for line in _read(_PROC / "cgroup").splitlines()]
    for mount in _read(_PROC / "mountinfo").splitlines():
        _, _, _, root, folder, *_, kind, _, options = mount.split(" ")
        for _, controllers, group in memberships:
            version_1 = kind == "cgroup" and controller in set(options.split(",")) & set(controllers.split(","))
            if version_1 or (kind == "cgroup2" and not controllers):
                # A container may mount only its own part of the tree.
                inner = Path(group).relative_to(root) if Path(group).is_relative_to(root) else Path()
                yield from (Path(folder, each) for each in (inner, *inner.parents))


def _quota(group: Path) -> float:
    version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
    quota, period = _read(group / "cpu.max").split() or version_1
    return int(quota) / int(period) if quota.isdecimal() else math.inf


def _memory_limit(group: Path) -> float:
    return min(_limit(_read(group / name)) for name in _MEMORY_LIMITS)


def _memory_use(group: Path) -> int:
    """Returns a cgroup's use without the file cache, which gives way to any other use."""
    statistics = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    for name, cached in _MEMORY_USES.items():
        if use := _read(group / name):
            return max(0, int(use) - sum(int(statistics.get(each, 0)) for each in cached))
    return 0


def _slurm(name: str) -> float:
    """Reads one limit of the Slurm allocation. Many sites allocate without enforcing it."""
    return _limit(os.environ.get(f"SLURM_{name}", ""))


def _slurm_memory() -> float:
    by_cpu, by_gpu = (_slurm(f"MEM_PER_{unit}") * _slurm(f"{unit}S_ON_NODE") for unit in ("CPU", "GPU"))
    return min(_slurm("MEM_PER_NODE"), by_cpu, by_gpu) * 2**20


def _session_memory() -> int:
    """Sums what the processes of this session hold. Slurm gives each step a session."""
    total, session = 0, os.getsid(0)
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session:
                memory = process.memory_info()
                total += memory.rss - memory.shared
    return total


def _limit(text: str) -> float:
    """Parses a limit. Anything but a positive number means none."""
    return (int(text) if text.isdecimal() else 0) or math.inf


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:
        return ""
