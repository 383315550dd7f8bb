"""What a worker tells the driver, through `tune.report`."""

from typing import Any

import msgspec
import ray

from aro_cluster.driver.trial import AtCheckpoint, Event, Notice
from aro_cluster.run.heartbeat import TrialProgress
from aro_cluster.run.records import TrialEnded
from aro_datasets.errors import DamagedObjectError, StoreError, UnusableGpuError


class Began(msgspec.Struct, frozen=True):
    node: str


class NodeFault(msgspec.Struct, frozen=True):
    """The node cannot train, whatever the trial."""

    node: str
    cause: str
    of_storage: bool


class Damaged(msgspec.Struct, frozen=True):
    """An object that another node may have a copy of."""

    location: str
    key: str
    cause: str


Message = Event | Began | NodeFault | Damaged

_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (TrialProgress, AtCheckpoint, Notice, TrialEnded, Began, NodeFault, Damaged)
}


def fault_of(error: StoreError | UnusableGpuError) -> NodeFault | Damaged:
    """For an error on this node."""
    if isinstance(error, DamagedObjectError):
        return Damaged(error.location, error.key, str(error))
    return NodeFault(ray.get_runtime_context().get_node_id(), str(error), isinstance(error, StoreError))


def as_result(message: Message) -> dict[str, str]:
    return {"kind": type(message).__name__, "message": msgspec.json.encode(message).decode()}


def message_in(result: dict[str, Any]) -> Message:
    return msgspec.json.decode(result["message"], type=_KINDS[result["kind"]])
