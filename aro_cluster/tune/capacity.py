"""Counts the trials that the cluster can run now, as its nodes come and go."""

import dataclasses
import math
import time
from collections.abc import Callable, Collection, Iterable
from typing import NoReturn

from aro_cluster.driver.lease import Lease
from aro_cluster.run.heartbeat import Progress
from aro_cluster.run.log import Log
from aro_cluster.run.replay import Run
from aro_cluster.trainers import RunTrainer
from aro_cluster.tune.cluster import preflight
from aro_cluster.tune.cluster.autoscaler import Requests, has_autoscaler
from aro_cluster.tune.cluster.faults import NodeFault
from aro_cluster.tune.cluster.launches import FailedLaunches
from aro_cluster.tune.cluster.nodes import Nodes
from aro_cluster.tune.cluster.placing import among
from aro_cluster.tune.cluster.preflight import Needs
from aro_cluster.tune.cluster.resources import Share, divide
from aro_cluster.tune.gpu_hosts import GpuHosts
from aro_cluster.tune.gpu_packings import GpuPackings
from aro_datasets.errors import AroError, listed
from aro_datasets.host.environment import seconds

_GPU_NODE, _CPU_NODE = {"CPU": 1.0, "GPU": 1.0}, {"CPU": 1.0}
_WAIT_SECONDS = 0.2
_MOST_BAD_IN_A_ROW = 3
_PATIENCE_SECONDS = 1800
_REFUSAL_SECONDS = 10
"""A node that has just died counts against the autoscaler's limits for a moment."""
_NO_WORKER = (
    "No node offers a CPU, and no autoscaler can start one, so no trial could ever run. Add a worker node."
)


class Capacity:
    """Sizes the trials to the usable nodes, and asks the autoscaler for more nodes.

    `needs` is None for the private Ray, whose one node is this machine.
    """

    def __init__(
        self, run: Run, lease: Lease, log: Log, progress: Progress, trainer: RunTrainer, needs: Needs | None
    ) -> None:
        self._run, self._lease, self._log, self._progress = run, lease, log, progress
        self._trainer, self._needs = trainer, needs
        self._most = run.driver.slots if run.driver else None
        self._autoscaled = needs is not None and has_autoscaler()
        self._launches = FailedLaunches() if self._autoscaled else None
        self._patience = seconds("ARO_NODE_PATIENCE", _PATIENCE_SECONDS)
        self._requests, self._asking = Requests(), True
        self._packings = GpuPackings(run, log, self._most, self.blame)
        self._kind = _CPU_NODE
        self._roomiest = (0.0, 0.0)
        self._without_since = self._refused_since = math.inf
        self._selected: set[str] = set()
        self.nodes = Nodes(lease, log, trainer, needs)
        self.hosts: GpuHosts | None = None
        self.share, self.slots = Share(0, 0), 0
        self.selector: dict[str, str] = {}
        """The label selector of the nodes on which a trial may be placed."""

    def prepare(self, on_wait: Callable[[], None]) -> None:
        """Returns once a node has passed its checks, and a trial can start."""
        nodes = self.nodes

        def wait_until(condition: Callable[[], object]) -> None:
            self._look()
            while not condition():
                on_wait()
                time.sleep(_WAIT_SECONDS)
                self._look()

        def refuse(*more: str) -> NoReturn:
            wait_until(lambda: not nodes.undecided)
            self._stop(*more)

        wait_until(lambda: nodes.driver not in nodes.undecided)
        if nodes.driver in nodes.aside and not self._of_kind([nodes.driver], _CPU_NODE):
            refuse()
        if self._autoscaled and nodes.holders and len(nodes.alive) == 1:
            refuse(*map(preflight.on_own_disk, nodes.holders))
        for self._kind in _GPU_NODE, _CPU_NODE:
            if self._of_kind(nodes.alive):
                break
            if self._autoscaled and self._requests.can_start(self._kind, on_wait):
                self._log.add(f"Waiting for the autoscaler to start a {self._kind_name} node.")
                break
        else:
            refuse(_NO_WORKER)
        wait_until(self._has_first_node)
        self.update(1)

    def update(self, demand: int, trial_waits: bool = False) -> None:
        """Counts the slots again, and asks for nodes for `demand` trials. Raises if none can ever train."""
        self._look()
        self._measure()
        workers = self._resources(self._of_kind(self.nodes.usable, _CPU_NODE))
        totals = sum(each.get("GPU", 0) for each in workers), sum(each["CPU"] for each in workers)
        if self._of_kind(self.nodes.alive, _GPU_NODE):  # Also one that comes late, and cannot use its GPU.
            self._kind = _GPU_NODE
        # Trials keep their size when nodes leave, so that fewer run. They never move from GPUs to CPUs.
        same_kind = bool(totals[0]) or self._kind is _CPU_NODE
        if workers and same_kind and (totals >= self._roomiest or not self.share.fitting(workers)):
            self._roomiest, self.share = totals, self._divide(workers)
        self._stop_without_nodes()
        # Tune reuses a worker only under the same selector, so the mere loss of a node leaves it as it is.
        usable = self._of_kind(self.nodes.usable)
        if usable and usable != self._selected - self.nodes.lost:
            self._selected, self.selector = usable, among(usable)
        slots = min(self.share.fitting(workers), self._most or self.share.slots)
        if slots != self.slots and (self._needs or self.slots):
            waiting = "" if slots else " Waiting for nodes."
            self._log.add(f"The cluster has room for {slots} trial{'s' * (slots != 1)} at once.{waiting}")
        self.slots = self._progress.slots = slots
        coming = self.share.fitting(self._resources(self.nodes.undecided))
        self._ask_for(min(self._most or 1, demand) - slots - coming, self.share.request(), trial_waits)

    def blame(self, fault: NodeFault) -> None:
        """Sets the node aside, unless the store is down for the driver too."""
        cause = fault.cause
        if fault.of_storage:
            if not self._lease.store_answers:
                return
            cause = (
                f"A worker could not read or write what it needs: {cause} If the data has moved, "
                "repeat the `aro search` command with the new --data."
            )
        self.nodes.set_aside(fault.node, cause)
        if fault.of_storage:
            self.nodes.check_later(fault.node)

    def close(self) -> None:
        self._requests.close()
        if self.hosts:
            self.hosts.close()

    @property
    def _kind_name(self) -> str:
        return "GPU" if self._kind is _GPU_NODE else "CPU"

    def _of_kind(self, nodes: Iterable[str], kind: Collection[str] = ()) -> set[str]:
        """Picks the live nodes that offer the resources in `kind`: by default, those that the search trains on."""
        alive, kind = self.nodes.alive, kind or self._kind
        return {node for node in nodes if node in alive and all(map(alive[node]["Resources"].get, kind))}

    def _resources(self, nodes: Iterable[str]) -> list[dict[str, float]]:
        return [self.nodes.alive[node]["Resources"] for node in nodes]

    def _look(self) -> None:
        self.nodes.look()
        for cause in self._launches.news() if self._launches else ():
            self._log.add(cause)

    def _has_first_node(self) -> bool:
        nodes = self.nodes
        self._ask_for(int(not self._of_kind(nodes.usable | nodes.undecided)), self._kind)
        self._stop_without_nodes()
        if not self._of_kind(nodes.usable):
            return False
        if not self._progress.checked:
            self._progress.checked = self._progress.changed = True
        return not self._measure() and bool(self._of_kind(nodes.usable))

    def _ask_for(self, count: int, bundle: dict[str, float], trial_waits: bool = False) -> None:
        nodes, was_asking = self.nodes, self._asking
        self._asking = len(nodes.bad_in_a_row) < _MOST_BAD_IN_A_ROW
        if self._autoscaled and was_asking and not self._asking:
            self._log.add(f"{len(nodes.bad_in_a_row)} nodes in a row were bad, so no more are asked for.")
        if self._needs:
            avoid = nodes.alive.keys() - nodes.usable
            self._requests.ask_for(max(count, 0) if self._asking else 0, bundle, avoid, trial_waits)

    def _stop_without_nodes(self) -> None:
        """Raises when no node can train and none is to be expected. One that was merely lost may be replaced."""
        nodes, now = self.nodes, time.monotonic()
        if self._of_kind(nodes.usable):
            self._without_since = self._refused_since = math.inf
            return
        self._without_since = min(self._without_since, now)
        if nodes.undecided:
            return
        bad = self._of_kind(nodes.aside)
        if not self._autoscaled:
            if bad:
                self._stop()
            return
        if not self._asking:
            self._stop(f"The last {len(nodes.bad_in_a_row)} nodes were all bad, so no more were asked for.")
        self._refused_since = min(self._refused_since, now) if bad and self._requests.all_refused() else math.inf
        if now - self._refused_since >= _REFUSAL_SECONDS:
            self._stop(f"The autoscaler may start no other {self._kind_name} node.")
        if now - self._without_since >= self._patience:
            self._stop(
                f"No usable {self._kind_name} node came in {self._patience:.0f} s. "
                "ARO_NODE_PATIENCE, on the driver's node, sets that wait in seconds."
            )

    def _stop(self, *more: str) -> NoReturn:
        reports = self.nodes.aside.values()
        if self._needs:
            error = preflight.refusal(reports, [*(self._launches.causes if self._launches else ()), *more])
            raise AroError(f"{error}\nNo finished trial is lost. Mend that, and use `aro resume`.")
        problems = [problem for report in reports for problem in report.problems]
        raise AroError(
            listed("This machine cannot run this search:", [*problems, *more])
            + f"\nMend that, and go on with: {self._run.resume_command()}"
        )

    def _measure(self) -> bool:
        """Measures how many trials suit each type of GPU. Returns whether any is still being measured."""
        gpu_nodes = self._of_kind(self.nodes.usable, _GPU_NODE)
        if not (gpu_nodes and self._trainer.shares_process):
            return False
        if not self.hosts:
            self.hosts = GpuHosts(self._trainer, self._run.store.location)
            self._log.add("Preparing the GPUs. A first self-check takes minutes if it compiles.")
        if self._most and not self._autoscaled:
            return False
        return self._packings.measure(self.hosts, dict(zip(gpu_nodes, self._resources(gpu_nodes), strict=True)))

    def _divide(self, workers: list[dict[str, float]]) -> Share:
        if self._most and not self._autoscaled:
            share = divide(workers, self._most)
            # On a cluster, more nodes may come. Trials on a fraction of a core would not wait for them.
            return (
                dataclasses.replace(share, cpus=max(share.cpus, 1)) if self._needs and not share.per_gpu else share
            )
        share = divide(workers, None)
        return divide(workers, share.slots * self._packings.fewest) if share.per_gpu else share
