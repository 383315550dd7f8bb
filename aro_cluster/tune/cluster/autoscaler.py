"""Asks Ray's autoscaler for nodes.

The requests are placement groups that stay pending. Unlike `request_resources`, they end with the job, so a killed
driver keeps no machine running.
"""

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from aro_cluster.tune.cluster.placing import apart_from

_VERDICT_SECONDS = 30
_POLL_SECONDS = 0.25


def _status() -> Any:
    return GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status())


def has_autoscaler() -> bool:
    """Whether the cluster runs version 2 of the autoscaler, which knows each node as an instance."""
    return any(node.instance_id for node in _status().cluster_resource_state.node_states)


def failed_launches() -> list[tuple[str, str, int]]:
    """Lists the nodes that could not be started: the type, Ray's reason and the time of each."""
    failures = _status().autoscaling_state.failed_instance_requests
    return [(each.ray_node_type_name, each.reason, each.failed_ts) for each in failures]


class Requests:
    """The driver's open requests for room on new nodes."""

    def __init__(self) -> None:
        self._wanted: tuple[dict[str, float], dict[str, str]] = {}, {}
        self._groups: list[PlacementGroup] = []

    def ask_for(
        self, count: int, bundle: Mapping[str, float], avoid: Collection[str] = (), trial_waits: bool = False
    ) -> None:
        """Asks for room for `count` more bundles, on nodes not in `avoid`. Room once granted is freed for trials.

        Ray tries a new request before an old one, so none is made while a trial waits for its place.
        """
        amounts, selector = wanted = {name: amount for name, amount in bundle.items() if amount}, apart_from(avoid)
        keep = count if wanted == self._wanted and not any(map(_granted, self._groups)) else 0
        for group in self._groups[keep:]:
            remove_placement_group(group)
        self._wanted, self._groups = wanted, self._groups[:keep]
        while len(self._groups) < count and not trial_waits:
            self._groups.append(placement_group([amounts], bundle_label_selector=[selector] if selector else None))

    def all_refused(self) -> bool:
        """Whether the autoscaler has found that it may start no node for any of them."""
        refused = "".join(each.details for each in _status().autoscaling_state.infeasible_gang_resource_requests)
        return bool(self._groups) and all(group.id.hex() in refused for group in self._groups)

    def can_start(self, bundle: Mapping[str, float], on_wait: Callable[[], None]) -> bool:
        """Whether the autoscaler has a type of node for it. If so, that node is on its way."""
        self.ask_for(1, bundle)
        group, asked = self._groups[0], None
        deadline = time.monotonic() + _VERDICT_SECONDS
        while time.monotonic() < deadline:
            status, name = _status(), group.id.hex()
            state, verdict = status.cluster_resource_state, status.autoscaling_state
            if _granted(group):
                return True
            if any(name in each.details for each in verdict.infeasible_gang_resource_requests):
                break
            if asked is None and any(name in each.details for each in state.pending_gang_resource_requests):
                asked = state.cluster_resource_state_version
            if asked is not None and verdict.last_seen_cluster_resource_state_version >= asked:
                return True
            on_wait()
            time.sleep(_POLL_SECONDS)
        self.close()
        return False

    def close(self) -> None:
        self.ask_for(0, {})


def _granted(group: PlacementGroup) -> bool:
    return placement_group_table(group).get("state") == "CREATED"
