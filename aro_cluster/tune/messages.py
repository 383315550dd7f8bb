"""What a worker tells the driver, through `tune.report`."""

from typing import Any

import msgspec

from aro_cluster.run.heartbeat import TrialProgress
from aro_cluster.run.records import TrialEnded
from aro_cluster.run.trial import AtCheckpoint, Event, Notice


class Began(msgspec.Struct, frozen=True):
    node: str


class Unreachable(msgspec.Struct, frozen=True):
    cause: str
    damaged: tuple[str, str] | None = None
    """The location and the key of an object that another node may have a copy of."""


Message = Event | Began | Unreachable

_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (TrialProgress, AtCheckpoint, Notice, TrialEnded, Began, Unreachable)
}


def as_result(message: Message) -> dict[str, str]:
    return {"kind": type(message).__name__, "message": msgspec.json.encode(message).decode()}


def message_in(result: dict[str, Any]) -> Message:
    return msgspec.json.decode(result["message"], type=_KINDS[result["kind"]])
