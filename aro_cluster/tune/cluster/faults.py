"""Faults of a node or of stored data, for which no trial is to blame, and the repair of damaged data."""

from collections.abc import Iterable
from contextlib import suppress

import msgspec
import ray
from ray.exceptions import RayError

from aro_cluster.tune.cluster.placing import on_node
from aro_datasets.errors import DamagedObjectError, StoreError, UnusableGpuError
from aro_datasets.storage.cache import restore
from aro_datasets.storage.store import worker_store

_SECONDS_FOR_A_NODE = 120


class NodeFault(msgspec.Struct, frozen=True):
    """The node cannot train, whatever the trial."""

    node: str
    cause: str
    of_storage: bool


class Damaged(msgspec.Struct, frozen=True):
    """A stored shard or weights file is damaged. A node's cache may have a sound copy."""

    location: str
    key: str
    cause: str


def fault_of(error: StoreError | UnusableGpuError) -> NodeFault | Damaged:
    if isinstance(error, DamagedObjectError):
        return Damaged(error.location, error.key, str(error))
    return NodeFault(ray.get_runtime_context().get_node_id(), str(error), isinstance(error, StoreError))


def repair(location: str, key: str, nodes: Iterable[str]) -> bool:
    """Writes the object again from the first of the nodes that has it. Returns whether one had."""
    for node in nodes:
        with suppress(RayError):
            if ray.get(on_node(_restore, node).remote(location, key), timeout=_SECONDS_FOR_A_NODE):
                return True
    return False


def _restore(location: str, key: str) -> bool:
    return restore(worker_store(location), key)
