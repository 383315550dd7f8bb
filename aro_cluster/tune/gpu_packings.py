"""Measures how many trials at once suit each type of GPU."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from aro_cluster.driver.assignments import defaults_assignment
from aro_cluster.run.log import Log
from aro_cluster.run.replay import Run
from aro_cluster.tune.cluster.faults import Damaged, NodeFault
from aro_cluster.tune.cluster.placing import cause_of, ready
from aro_cluster.tune.cluster.resources import divide
from aro_cluster.tune.gpu_hosts import GpuHosts

_LEAST_ROUNDS = 3
"""Trials that run together cannot learn from each other, so packing leaves the search this many turns."""
_LONGEST_SECONDS = 3600
"""It includes the self-check, and compiling twice."""
_TYPE = "accelerator_type:"


class GpuPackings:
    """Measures each type of GPU once, in the background. `blame` is told of a node that cannot train."""

    def __init__(self, run: Run, log: Log, most_slots: int | None, blame: Callable[[NodeFault], None]) -> None:
        self._run, self._log, self._most_slots, self._blame = run, log, most_slots, blame
        self._counts: dict[str, int] = {}
        self._measuring: dict[str, tuple[Any, set[str], float]] = {}
        """The future, the nodes that it may run on, and when it is given up."""
        self._retried: set[str] = set()

    @property
    def fewest(self) -> int:
        return min(self._counts.values(), default=1)

    def measure(self, hosts: GpuHosts, nodes: Mapping[str, Mapping[str, float]]) -> bool:
        """Starts and collects measurements on these nodes, given with their resources. True means: call again."""
        by_type = defaultdict(set)
        for node, resources in nodes.items():
            by_type[next((name for name in resources if name.startswith(_TYPE)), "")].add(node)
        for kind, (future, asked, due) in list(self._measuring.items()):
            if not asked <= by_type[kind]:  # It would fail, or wait, for a node that has gone.
                ray.cancel(self._measuring.pop(kind)[0], force=True)
            elif ready([future]):
                self._take(kind, self._measuring.pop(kind)[0])
                return True  # A node may have been set aside.
            elif time.monotonic() > due:
                ray.cancel(self._measuring.pop(kind)[0], force=True)
                hosts.end_measuring_host()
                self._give_up(kind, f"It hung for {_LONGEST_SECONDS} s.")
        for kind in by_type.keys() - self._counts.keys() - self._measuring.keys():
            if by_type[kind]:
                run, share = self._run, divide(list(nodes.values()), None)
                most = run.likely_trainings // (_LEAST_ROUNDS * share.devices)
                most = min(most, self._most_slots or run.budget)
                assignment = defaults_assignment(run, share.threads, share.devices, gpu=True)
                future = hosts.trials_at_once(assignment, most, by_type[kind])
                self._measuring[kind] = future, by_type[kind], time.monotonic() + _LONGEST_SECONDS
        return bool(self._measuring)

    def _take(self, kind: str, future: Any) -> None:
        try:
            result = ray.get(future)
        except RayError as error:
            if not isinstance(error, RayTaskError) and kind not in self._retried:  # Its node may have gone.
                self._retried.add(kind)
                return
            result = cause_of(error)
        if isinstance(result, NodeFault):
            self._blame(result)
        elif isinstance(result, int):
            self._counts[kind] = result
        else:
            self._give_up(kind, result.cause if isinstance(result, Damaged) else result)

    def _give_up(self, kind: str, cause: str) -> None:
        self._counts[kind] = 1
        self._log.add(
            f"Measuring how many trials suit one {kind.removeprefix(_TYPE) or 'GPU'} failed, so each GPU runs "
            f"one at a time. {cause}"
        )
