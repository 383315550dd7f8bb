"""How many trials the cluster can run now, as its nodes come and go."""

import dataclasses
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from aro_cluster.objectives import Objective
from aro_cluster.run.assignments import defaults_assignment
from aro_cluster.run.ownership import Ownership
from aro_cluster.tune import preflight
from aro_cluster.tune.autoscaler import Requests, has_autoscaler
from aro_cluster.tune.gpu_hosts import GpuHosts
from aro_cluster.tune.preflight import Needs, Node, NodeReport
from aro_cluster.tune.resources import Share, divide

_LEAST_ROUNDS = 3
"""Trials that run together cannot learn from each other, so packing leaves the search this many turns."""
_FIRST_NODES = ({"CPU": 1, "GPU": 1}, {"CPU": 1})
_WAIT_SECONDS = 0.2
_NO_WORKER = (
    "No node offers a CPU, and no autoscaler can start one, so no trial could ever run. Add a worker node."
)


class Capacity:
    """`needs` is None for the private Ray, whose one node is this machine."""

    def __init__(self, ownership: Ownership, objective: Objective, needs: Needs | None) -> None:
        self._ownership, self._objective, self._needs = ownership, objective, needs
        self._most = ownership.driver.slots
        self._autoscaled = needs is not None and has_autoscaler()
        self._requests = Requests()
        self._inspections: dict[str, Any] = {}
        self._reports: dict[str, NodeReport] = {}
        self._measuring: dict[str, Any] = {}
        self._packings: dict[str, int] = {}
        """By the type of GPU."""
        self._nodes: list[Node] = []
        self._roomiest = (0.0, 0.0)
        self.hosts: GpuHosts | None = None
        self.lost: set[str | None] = set()
        self.share, self.slots = Share(0, 0), 0

    def prepare(self, on_wait: Callable[[], None]) -> None:
        """Returns once the cluster has passed its checks, and a trial can start."""
        log = self._ownership.log

        def wait_until(condition: Callable[[], object]) -> None:
            self._look()
            while not condition():
                on_wait()
                time.sleep(_WAIT_SECONDS)
                self._look()

        wait_until(lambda: not self._inspections)
        self._refuse_problems(self._autoscaled, [] if self._autoscaled or self._offer("CPU") else [_NO_WORKER])
        first = next(
            (
                bundle
                for bundle in _FIRST_NODES
                if self._offer(*bundle) or (self._autoscaled and self._requests.can_start(bundle, on_wait))
            ),
            None,
        )
        self._refuse_problems(False, [] if first else [_NO_WORKER])
        self._ownership.checked = True
        self._ownership.publish_soon()
        assert first
        if not self._offer(*first):
            log.add(f"Waiting for the autoscaler to start a {'GPU' if 'GPU' in first else 'CPU'} node.")
        wait_until(lambda: self._offer(*first) and not self._inspections)
        self._requests.close()
        self._refuse_problems(False)
        wait_until(lambda: not self._measure())
        self.update(1)

    def update(self, demand: int, trial_waits: bool = False) -> None:
        self._look()
        self._refuse_problems(False)
        self._measure()
        workers = [node["Resources"] for node in self._nodes if node["Resources"].get("CPU")]
        totals = sum(each.get("GPU", 0) for each in workers), sum(each["CPU"] for each in workers)
        # Trials keep their size when nodes leave, so that fewer run. They never move from GPUs to CPUs.
        same_kind = bool(totals[0]) >= bool(self.share.per_gpu)
        if workers and same_kind and (totals >= self._roomiest or not self.share.fitting(workers)):
            self._roomiest, self.share = totals, self._divide(workers)
        slots = min(self.share.fitting(workers), self._most or self.share.slots)
        if slots != self.slots and (self._needs or self.slots):
            waiting = "" if slots else " Waiting for nodes."
            self._ownership.log.add(
                f"The cluster has room for {slots} trial{'s' * (slots != 1)} at once.{waiting}"
            )
        self.slots = self._ownership.slots = slots
        if self._needs:
            self._requests.ask_for(max(min(self._most or 1, demand) - slots, 0), self.share.request(), trial_waits)

    def close(self) -> None:
        self._requests.close()
        if self.hosts:
            self.hosts.close()

    def _offer(self, *resources: str) -> bool:
        return any(all(node["Resources"].get(name) for name in resources) for node in self._nodes)

    def _look(self) -> None:
        nodes = ray.nodes()
        self._nodes = [node for node in nodes if node["Alive"]]
        self.lost = {node["NodeID"] for node in nodes if not node["Alive"]}
        for node in self._nodes:
            if self._needs and node["NodeID"] not in self._reports | self._inspections:
                self._inspections[node["NodeID"]] = preflight.inspect(node, self._needs, self._objective.check)
        self._reports |= _collect(self._inspections, NodeReport(""))
        for gone in map(str, self.lost):
            self._inspections.pop(gone, None)
            self._reports.pop(gone, None)

    def _refuse_problems(self, may_grow: bool, more: list[str] | None = None) -> None:
        preflight.refuse_problems(list(self._reports.values()), may_grow, more or [])

    def _measure(self) -> bool:
        """How many trials suit each type of GPU. Returns whether any is still being measured."""
        gpu_nodes = [node["Resources"] for node in self._nodes if node["Resources"].get("GPU")]
        if not (gpu_nodes and self._objective.shares_process):
            return False
        run = self._ownership.run
        self.hosts = self.hosts or GpuHosts(self._objective, run.store.location)
        if self._most and not self._autoscaled:
            return False
        for node in gpu_nodes:
            kind = next((name for name in node if name.startswith("accelerator_type:")), "")
            if node.get("CPU") and kind not in self._packings | self._measuring:
                share = divide(gpu_nodes, None)
                most = min(run.likely_trainings // (_LEAST_ROUNDS * share.devices), self._most or run.budget)
                assignment = defaults_assignment(run, share.threads, share.devices)
                self._measuring[kind] = self.hosts.trials_at_once(assignment, most, kind)
        self._packings |= _collect(self._measuring, 1)  # If it fails, the first trials will show why.
        return bool(self._measuring)

    def _divide(self, workers: list[dict[str, float]]) -> Share:
        if self._most and not self._autoscaled:
            share = divide(workers, self._most)
            # On a cluster, more nodes may come. Trials on a fraction of a core would not wait for them.
            return (
                dataclasses.replace(share, cpus=max(share.cpus, 1)) if self._needs and not share.per_gpu else share
            )
        share = divide(workers, None)
        return divide(workers, share.slots * min(self._packings.values(), default=1)) if share.per_gpu else share


def _collect(futures: dict[str, Any], if_lost: Any) -> dict[str, Any]:
    """The results that are ready, which leave `futures`."""
    ready = ray.wait(list(futures.values()), num_returns=len(futures), timeout=0)[0] if futures else []
    results = {name: if_lost for name, future in futures.items() if future in ready}
    for name in results:
        with suppress(RayError):
            results[name] = ray.get(futures.pop(name))
    return results
