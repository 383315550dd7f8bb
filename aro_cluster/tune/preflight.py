"""Whether a cluster's nodes can run a search. It imports only what Ray needs, so as to name what is missing."""

import importlib.metadata
import socket
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from packaging.requirements import Requirement
from packaging.version import Version

from aro_datasets.errors import AroError, listed
from aro_datasets.redaction import redacted
from aro_datasets.store import is_remote, open_store

_TRAINERS = ("torch", "ultralytics")
"""Only nodes that train need these, and then all in one version, or trials could not be compared."""
_ANY_BUILD = {
    "opencv-python-headless": ("opencv-python", "opencv-contrib-python", "opencv-contrib-python-headless"),
    "ultralytics-opencv-headless": ("ultralytics",),
}
_LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay", "tmpfs", "apfs", "ntfs")
_FIRST_RECORD, _MANIFEST = "journal/00000000.json", "manifest.json"

Node = Mapping[str, Any]
"""As `ray.nodes` gives it."""


@dataclass(frozen=True)
class Needs:
    run: str
    shards: str
    requirements: Sequence[str]


@dataclass
class NodeReport:
    name: str
    problems: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    on_own_disk: list[str] = field(default_factory=list)


def requirements(extras: Sequence[str]) -> list[str]:
    """Read where aro is installed: shipped code has no metadata."""
    declared = map(Requirement, importlib.metadata.requires("aro-cluster") or [])
    return [
        f"{each.name}{each.specifier}"
        for each in declared
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras)
    ]


def inspect(node: Node, needs: Needs, check: Callable[[], None] | None = None) -> Any:
    """A future of the node's report. `check` runs there if the node is to train."""
    task = ray.remote(num_cpus=0, max_retries=0, label_selector={"ray.io/node-id": node["NodeID"]})(_inspect)
    return task.remote(
        node["NodeID"], bool(node["Resources"].get("CPU")), needs, check and ray.cloudpickle.dumps(check)
    )


def refuse_problems(reports: Sequence[NodeReport], may_grow: bool, more: Sequence[str] = ()) -> None:
    nodes_by_problem, versions, holders = defaultdict(list), defaultdict(set), defaultdict(list)
    for report in reports:
        for problem in report.problems:
            nodes_by_problem[problem].append(report.name)
        for package, version in report.versions.items():
            versions[package].add(version)
        for location in report.on_own_disk:
            holders[location].append(report.name)
    problems = [f"{_some(names)}: {problem}" for problem, names in nodes_by_problem.items()]
    problems += [
        f"The workers have different versions of {package}: {', '.join(sorted(found))}."
        for package, found in versions.items()
        if len(found) > 1
    ]
    # One node may have it on its own disk, and export it to the others.
    problems += [
        f"{location} is on one node's own disk, which other nodes cannot see. Use s3:// or a network file system."
        for location, names in holders.items()
        if len(names) > 1 or (may_grow and len(reports) == 1)
    ]
    if problems or more:
        raise AroError(listed("The cluster cannot run this search:", [*problems, *more]))


def _some(names: list[str], most: int = 3) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return f"On {', '.join(names[:most])}{rest}"


def _inspect(node_id: str, trains: bool, needs: Needs, check: bytes | None) -> NodeReport:
    report = NodeReport(f"{socket.gethostname()} (node {node_id[:8]})")
    if sys.version_info < (3, 11):  # noqa: UP036
        report.problems.append(f"Python is {sys.version.split()[0]}, and aro needs 3.11 or later.")
    for requirement in map(Requirement, needs.requirements):
        trainer = next((name for name in _TRAINERS if requirement.name.startswith(name)), None)
        if trainer and not trains:
            continue
        if not (version := _installed(requirement.name)):
            report.problems.append(f"{requirement} is not installed.")
        elif not requirement.specifier.contains(version, prereleases=True):
            report.problems.append(f"{requirement.name} is {version}, and aro needs {requirement.specifier}.")
        elif trainer:
            report.versions[trainer] = Version(version).public
    report.problems += _storage_problems(needs, trains)
    folders = [location for location in (needs.run, needs.shards) if not is_remote(location)]
    report.on_own_disk = [each for each in folders if not each.startswith(f"{needs.run}/") and _is_local(each)]
    if check and trains and not report.problems:
        try:
            ray.cloudpickle.loads(check)()
        except Exception as error:
            report.problems.append(redacted(str(error)))
    return report


def _installed(name: str) -> str | None:
    for candidate in (name, *_ANY_BUILD.get(name, ())):
        for distribution in importlib.metadata.distributions(name=candidate):
            return distribution.version
    return None


def _storage_problems(needs: Needs, trains: bool) -> Iterator[str]:
    def use_run() -> None:
        store, probe = open_store(needs.run), f"heartbeats/{uuid.uuid4().hex}.probe"
        store.read(_FIRST_RECORD)
        store.write(probe, b"")
        store.delete(probe)

    tries: dict[str, Callable[[], object]] = {"read and write the run": use_run}
    if trains:
        tries["read the data"] = lambda: open_store(needs.shards).read(_MANIFEST)
    for what, attempt in tries.items():
        try:
            attempt()
        except ImportError:
            return  # The package has been named already.
        except AroError as error:
            yield f"It cannot {what}. {error}"


def _is_local(folder: str) -> bool:
    import psutil  # Ray brings its own.

    mounts = [each for each in psutil.disk_partitions(all=True) if Path(folder).is_relative_to(each.mountpoint)]
    # Of mounts on one point, the last is on top.
    nearest = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return nearest is None or nearest.fstype.lower() in _LOCAL_FILE_SYSTEMS
