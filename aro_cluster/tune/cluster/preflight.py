"""Checks that a cluster's nodes can run a search. It imports only what Ray needs, to name what is missing."""

import importlib.metadata
import logging
import sys
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from packaging.requirements import Requirement
from packaging.version import Version

from aro_cluster.tune.cluster.placing import on_node
from aro_datasets.errors import AroError, StoreError, listed
from aro_datasets.redaction import redacted
from aro_datasets.storage.store import is_remote, open_store

_TRAINERS = ("torch", "timm", "transformers", "ultralytics")
"""Only nodes that train need these, and then all in one version, or trials could not be compared."""
_BUILDS = (
    ("opencv-python-headless", "opencv-python", "opencv-contrib-python", "opencv-contrib-python-headless"),
    ("ultralytics-opencv-headless", "ultralytics"),
)
"""A node may have another build of a package than the client."""
_LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay", "tmpfs", "apfs", "ntfs")
_FIRST_RECORD, _MANIFEST = "journal/00000000.json", "manifest.json"

Node = Mapping[str, Any]
"""An entry of `ray.nodes()`."""


@dataclass(frozen=True)
class Needs:
    """What every node must be able to reach, and must have installed."""

    run: str
    shards: str
    requirements: Sequence[str]


@dataclass
class NodeReport:
    name: str
    problems: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    on_own_disk: list[str] = field(default_factory=list)
    may_pass: bool = False
    """Whether its problems may go away by themselves."""


def requirements(extras: Sequence[str]) -> list[str]:
    """Lists the packages that aro needs with these extras. Shipped code has no metadata, so the client asks."""
    declared = map(Requirement, importlib.metadata.requires("aro-cluster") or [])
    return [
        f"{each.name}{each.specifier}"
        for each in declared
        if not each.name.startswith("onnx")  # Latency is measured on the machine that gives the command.
        and (not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras))
    ]


def name_of(node: Node) -> str:
    return f"{node['NodeManagerHostname']} (node {node['NodeID'][:8]}, {node['NodeManagerAddress']})"


def inspect(node: Node, needs: Needs, check: Callable[[bool], None] | None = None) -> Any:
    """Starts checking a node, and returns a future of its report.

    `check` runs there if the node is to train, and is told whether it has GPUs. A task that reserves no GPU sees
    them all. Its process then ends, and so frees their memory.
    """
    task = on_node(_inspect, node["NodeID"], max_calls=1)
    return task.remote(name_of(node), node["Resources"], needs, check and ray.cloudpickle.dumps(check))


def join_own_cluster() -> None:
    """Connects a job to the cluster that runs it."""
    ray.init("auto", logging_level=logging.ERROR, log_to_driver=False)


def refuse_bad_nodes(needs: Needs) -> None:
    """Checks all nodes at once, and raises if any has a problem."""
    reports = ray.get([inspect(node, needs) for node in ray.nodes() if node["Alive"]])
    if any(report.problems for report in reports):
        raise refusal(reports)


def on_own_disk(folder: str) -> str:
    return f"{folder} is on one node's own disk, which other nodes cannot see. Use s3:// or a network file system."


def refusal(reports: Iterable[NodeReport], more: Sequence[str] = ()) -> AroError:
    """Makes the error that lists each problem once, with the nodes that have it."""
    nodes_by_problem = defaultdict(list)
    for report in reports:
        for problem in report.problems:
            nodes_by_problem[problem].append(report.name)
    problems = [f"{_some(names)}: {problem}" for problem, names in nodes_by_problem.items()]
    return AroError(listed("The cluster cannot run this search:", [*problems, *more]))


def _some(names: list[str], most: int = 3) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return f"On {', '.join(names[:most])}{rest}"


def _inspect(name: str, resources: Mapping[str, float], needs: Needs, check: bytes | None) -> NodeReport:
    report, trains = NodeReport(name), bool(resources.get("CPU"))
    if sys.version_info < (3, 12):  # noqa: UP036
        report.problems.append(f"Python is {sys.version.split()[0]}, and aro needs 3.12 or later.")
    for requirement in map(Requirement, needs.requirements):
        trainer = next((each for each in _TRAINERS if requirement.name.startswith(each)), None)
        if trainer and not trains:
            continue
        if not (version := _installed(requirement.name)):
            report.problems.append(f"{requirement} is not installed.")
        elif not requirement.specifier.contains(version, prereleases=True):
            report.problems.append(f"{requirement.name} is {version}, and aro needs {requirement.specifier}.")
        elif trainer:
            report.versions[trainer] = Version(version).public
    storage = list(_storage_problems(needs, trains))
    report.may_pass = bool(storage and not report.problems)
    report.problems += storage
    folders = [location for location in (needs.run, needs.shards) if not is_remote(location)]
    report.on_own_disk = [each for each in folders if not each.startswith(f"{needs.run}/") and _is_local(each)]
    if check and trains and not report.problems:
        try:
            ray.cloudpickle.loads(check)(bool(resources.get("GPU")))
        except Exception as error:
            report.problems.append(redacted(str(error)))
            report.may_pass = isinstance(error, StoreError | MemoryError)
    return report


def _installed(name: str) -> str | None:
    for candidate in next((builds for builds in _BUILDS if name in builds), [name]):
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
