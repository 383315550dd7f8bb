"""Finds out why the autoscaler could not start nodes."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from aro_cluster.tune.cluster.autoscaler import failed_launches
from aro_cluster.tune.cluster.placing import on_node, ready
from aro_datasets.redaction import redacted

_POLL_SECONDS = 2
_LOG_TAIL_BYTES = 1 << 20
_MAX_REASON = 400
_RAYS_PREAMBLE = re.compile(r"^launch failed with .*? request id \S+: ?")
_IDENTIFIER = re.compile(r"[\w-]{32,}(?<!\D{32})")
"""A long id, such as a request's, which would make one reason read differently each time."""


class FailedLaunches:
    """Collects the causes of the launches that fail from now on."""

    def __init__(self) -> None:
        self._seen = set(failed_launches())
        self._polled = time.monotonic()
        self._readings: dict[str, Any] = {}
        """Futures of the reasons in the head's log, by the type of node."""
        self.causes: list[str] = []

    def news(self) -> list[str]:
        """Returns the causes that have not been given before."""
        known = len(self.causes)
        if time.monotonic() - self._polled >= _POLL_SECONDS:
            self._polled, failures = time.monotonic(), set(failed_launches())
            for node_type, reason, _ in failures - self._seen:
                if reason := _RAYS_PREAMBLE.sub("", reason):
                    self._add(node_type, reason)
                elif node_type not in self._readings:
                    self._readings[node_type] = _read_on_head(node_type)
            self._seen = failures
        for node_type, reading in list(self._readings.items()):
            if ready([reading]):
                del self._readings[node_type]
                reason = ""
                with suppress(RayError):
                    reason = ray.get(reading)
                self._add(node_type, reason or "Ray gives no reason. See monitor.log on the head.")
        return self.causes[known:]

    def _add(self, node_type: str, reason: str) -> None:
        reason = " ".join(_IDENTIFIER.sub("...", redacted(reason)).split())[:_MAX_REASON]
        if (cause := f"The autoscaler could not start a node of type {node_type}: {reason}") not in self.causes:
            self.causes.append(cause)


def _read_on_head(node_type: str) -> Any:
    """Returns a future of the reason in the head's log. Only on KubeRay does Ray put it in its status."""
    head = next(node for node in ray.nodes() if node["Alive"] and "node:__internal_head__" in node["Resources"])
    return on_node(_logged_reason, head["NodeID"]).remote(head["RayletSocketName"], node_type)


def _logged_reason(raylet_socket: str, node_type: str) -> str:
    path = Path(raylet_socket).parents[1] / "logs/monitor.log"
    with path.open("rb") as log:
        log.seek(max(os.fstat(log.fileno()).st_size - _LOG_TAIL_BYTES, 0))
        text = log.read().decode(errors="replace")
    reasons = re.findall(rf"Failed to launch \d+ nodes of type {re.escape(node_type)}: (.+)", text)
    return reasons[-1] if reasons else ""
