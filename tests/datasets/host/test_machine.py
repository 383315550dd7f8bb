"""The files are laid out as the kernel shows them, for each way of mounting cgroups."""

import os
import subprocess
import sys

import psutil
import pytest

from aro_datasets.host import machine

MIB = 2**20
JOB = "/slurm/job_7"


@pytest.fixture(autouse=True)
def cgroups(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(machine, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)

    def lay_out(memberships, mounts, files):
        lines = [
            f"37 36 0:33 {root} {tmp_path / folder} rw shared:9 - {kind} cgroup {options}\n"
            for root, folder, kind, options in mounts
        ]
        for name, text in (files | {"cgroup": memberships, "mountinfo": "".join(lines)}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return lay_out


def allowed():
    return machine.cores(), machine.total_memory() / MIB, machine.available_memory() / MIB


@pytest.mark.parametrize(("root", "job"), [("/", f"unified{JOB}"), (JOB, "unified")])
def test_version_2_limits_count_at_any_level(cgroups, root, job):
    files = {
        f"{job}/cpu.max": "350000 100000",
        f"{job}/memory.max": 100 * MIB,
        f"{job}/memory.current": 90 * MIB,
        f"{job}/memory.stat": f"anon {30 * MIB}\nactive_file {20 * MIB}\ninactive_file {40 * MIB}",
        f"{job}/step/cpu.max": "max 100000",
        f"{job}/step/memory.max": "max",
        f"{job}/step/memory.current": MIB,
        f"{job}/other/cpu.max": "100000 100000",
    }
    cgroups(f"0::{JOB}/step", [(root, "unified", "cgroup2", "rw")], files)
    assert allowed() == (3, 100, 70)


def test_version_1_has_a_tree_for_each_controller(cgroups):
    files = {
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
        "cpu/user/cpu.cfs_quota_us": 50000,
        "cpu/user/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 9223372036854771712,
        f"memory{JOB}/memory.limit_in_bytes": 100 * MIB,
        f"memory{JOB}/memory.usage_in_bytes": 90 * MIB,
        f"memory{JOB}/memory.stat": f"inactive_file 0\ntotal_inactive_file {50 * MIB}",
    }
    mounts = [("/", "cpu", "cgroup", "rw,cpu,cpuacct"), ("/", "memory", "cgroup", "rw,memory")]
    cgroups(f"4:memory:{JOB}/step\n3:cpuset:/\n1:cpu,cpuacct:/user/shell\n0::/", mounts, files)
    assert allowed() == (1, 100, 60)


@pytest.mark.parametrize(
    "memory", [{"MEM_PER_NODE": 600}, {"MEM_PER_CPU": 200}, {"MEM_PER_GPU": 300, "GPUS_ON_NODE": 2}]
)
def test_an_allocation_that_slurm_does_not_enforce(monkeypatch, memory):
    for name, value in (memory | {"CPUS_ON_NODE": 3}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    cores, total, available = allowed()
    assert (cores, total) == (3, 600)
    assert available < 590


def test_without_limits_it_is_the_whole_machine(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")  # Slurm's word for all of it.
    assert (machine.cores(), machine.total_memory()) == (64, psutil.virtual_memory().total)


@pytest.mark.parametrize("limit", ["SLURM_CPUS_ON_NODE", "OMP_NUM_THREADS"])
def test_thread_pools_follow_a_limit_that_their_libraries_cannot_see(limit):
    program = "import aro_datasets.images, cv2, pyarrow, threadpoolctl as t; "
    program += (
        "print({cv2.getNumThreads(), pyarrow.cpu_count(), *(p['num_threads'] for p in t.threadpool_info())})"
    )
    environment = os.environ | {limit: "1"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "{1}\n"
