"""Connects a run's coordinator to Tune: trials go out by the searcher, and reports come back by the scheduler."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from typing import Any

import msgspec
import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler

from aro_cluster.driver.assignments import assignment_of
from aro_cluster.driver.coordinator import Coordinator
from aro_cluster.driver.lease import Lease
from aro_cluster.driver.watchdog import Watchdog
from aro_cluster.run.heartbeat import TrialProgress
from aro_cluster.run.log import Log
from aro_cluster.run.records import TrialEnded
from aro_cluster.run.spec import seconds_in
from aro_cluster.tune.capacity import Capacity
from aro_cluster.tune.cluster.faults import Damaged, NodeFault, repair
from aro_cluster.tune.trainable import Began, Message, message_in
from aro_cluster.tune.worker_deaths import death_of, survive_memory_kills
from aro_datasets.errors import AroError

_WATCH_SECONDS = 0.5
_MOST_REPAIRS = 3


class TuneAdapter:
    """Runs the coordinator's trials as Tune's, and deals with dead workers, hung trials and changing nodes.

    One of our trials may take several attempts. Each attempt is a `Trial` to Tune.
    """

    def __init__(
        self, coordinator: Coordinator, lease: Lease, log: Log, capacity: Capacity, on_step: Callable[[], None]
    ) -> None:
        self._coordinator, self._lease, self._log, self._capacity = coordinator, lease, log, capacity
        self._run, self._on_step = coordinator.run, on_step
        coordinator.per_gpu = capacity.share.per_gpu or 1
        self._watchdog = Watchdog(seconds_in(self._run.spec.hang_time))
        self._watched, self._node_failed = time.monotonic(), False
        self._busy: set[str] = set()
        """Tune's ids of the attempts that hold a slot, which they do until their function returns."""
        self._attempts: dict[int, Trial] = {}
        """The present attempt of each trial. What an earlier one still reports is ignored."""
        self._nodes: dict[int, str] = {}
        self._repairs: Counter[tuple[str, str]] = Counter()
        self._error: Exception | None = None
        self._controller: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """Keeps the run out of Tune's snapshots. It resumes from its journal instead."""
        return {}

    @property
    def finished(self) -> bool:
        return self._run.course.finished  # Until then, a running trial may be handed back or leave budget unspent.

    def ask(self, trial_id: str) -> dict[str, Any] | None:
        """Returns the config of the next attempt, if a slot is free: one that waited for a slot would go stale."""
        capacity = self._capacity
        if not self._busy:
            self.step()  # With no trial alive, Tune polls here and takes no steps.
        if len(self._busy) >= capacity.slots or not (candidate := self._coordinator.next_trial()):
            return None
        self._busy.add(trial_id)
        trial, share = candidate.trial, capacity.share
        assignment = assignment_of(self._run, trial, share.threads, share.devices, bool(share.per_gpu))
        return {
            "trial": trial,
            "resources": share.request(self._coordinator.places(trial)),
            "nodes": capacity.selector,
            "hosts": capacity.hosts.name if capacity.hosts and share.per_gpu else None,
            "assignment": msgspec.json.encode(assignment).decode(),
        }

    def tell(self, trial_id: str, result: Mapping[str, Any], failed: bool) -> None:
        """Frees the attempt's slot. `receive` has had its result already."""
        self._busy.discard(trial_id)

    def added(self, attempt: Trial, controller: Any) -> None:
        """Notes the `Trial` that Tune has made from a config."""
        if self._controller is None:
            self._controller = controller
            survive_memory_kills(controller)
        self._attempts[attempt.config["trial"]] = attempt

    def receive(self, attempt: Trial, result: Mapping[str, Any]) -> bool:
        """Acts on a worker's report, for which the worker waits. Returns whether the attempt goes on."""
        trial = attempt.config["trial"]
        try:
            return self._attempts.get(trial) is not attempt or self._act_on(trial, message_in(result))
        except Exception as error:
            self._error = error  # Tune would bury it in an error of its own, so `step` raises it.
            return False

    def step(self) -> None:
        """Looks after the workers, the cluster and the limits, between Tune's steps. An error ends the search."""
        if self._error:
            raise self._error
        dead = self._attempts_that_are(Trial.ERROR)
        if dead or self._node_failed:
            self._node_failed = False
            self._watch_cluster()
        for trial, attempt in dead.items():
            self._worker_died(trial, attempt)
        self._lease.check()
        self._coordinator.check_time()
        if (now := time.monotonic()) - self._watched >= _WATCH_SECONDS:
            self._watch_cluster()
            # During an outage, silent workers are only waiting for the store.
            self._watch_trials(now - self._watched if self._lease.store_answers else 0)
            self._watched = now
        self._on_step()

    def _act_on(self, trial: int, message: Message) -> bool:
        match message:
            case Began():
                self._nodes[trial] = message.node
                self._watchdog.began(trial, self._run.length(trial))
                self._clear_if_aside(message.node)  # Tune may have placed it just before.
                return True
            case Damaged():
                self._release(trial)
                self._repair(trial, message)
                self._coordinator.hand_back(trial)
                return True
            case NodeFault():
                self._release(trial)
                self._coordinator.hand_back(trial)
                self._capacity.blame(message)
                self._clear_if_aside(message.node)
                self._node_failed = True
                return True
            case TrialProgress():
                self._watchdog.heard(trial)
            case TrialEnded():
                if (node := self._release(trial)) and not message.broke:
                    self._capacity.nodes.ended_a_trial(node)
        if not (goes_on := self._coordinator.receive(message)):
            self._release(trial)
        return goes_on

    def _attempts_that_are(self, status: str) -> dict[int, Trial]:
        return {trial: attempt for trial, attempt in self._attempts.items() if attempt.status == status}

    def _release(self, trial: int) -> str | None:
        """Forgets the trial's attempt. Returns the node that it ran on."""
        del self._attempts[trial]
        self._watchdog.forget(trial)
        return self._nodes.pop(trial, None)

    def _worker_died(self, trial: int, attempt: Trial) -> None:
        capacity, death = self._capacity, death_of(attempt)
        if death.out_of_memory:
            self._log.add(f"The worker of trial {trial} died. {death.cause}")
        self._coordinator.worker_died(trial, death.cause, self._release(trial), capacity.nodes.lost)
        if capacity.hosts and trial in self._run.ended:
            capacity.hosts.let_go(trial)

    def _repair(self, trial: int, damaged: Damaged) -> None:
        where = damaged.location, damaged.key
        self._repairs[where] += 1
        may_try = self._repairs[where] <= _MOST_REPAIRS * max(self._capacity.slots, 1)
        if not (may_try and repair(*where, self._capacity.nodes.usable)):
            raise AroError(f"A worker could not read what trial {trial} needs: {damaged.cause}")
        self._log.add(f"{'/'.join(where)} was damaged, and is restored from a node's cache.")

    def _watch_cluster(self) -> None:
        """Brings the capacity up to date, and takes back the attempts that wait for places that may have gone."""
        capacity, waiting = self._capacity, self._attempts_that_are(Trial.PENDING)
        before = capacity.share.request(), capacity.selector
        capacity.update(self._coordinator.demand, bool(waiting))
        self._coordinator.per_gpu = capacity.share.per_gpu or 1
        if (capacity.share.request(), capacity.selector) != before or len(self._attempts) > capacity.slots:
            for trial, attempt in waiting.items():
                self._release(trial)
                with redirect_stdout(None):  # Tune would announce it as completed.
                    self._controller.stop_trial(attempt)
                self._coordinator.hand_back(trial)

    def _watch_trials(self, seconds: float) -> None:
        """Kills the workers of the trials that have hung."""
        for trial, silence in self._watchdog.tick(seconds).items():
            self._kill_worker(trial)
            if self._capacity.hosts:
                self._capacity.hosts.end_host_of(trial)
            self._coordinator.hung(trial, silence)

    def _clear_if_aside(self, node: str) -> None:
        """Ends the attempts on a node that is set aside. Their trials go on elsewhere from their checkpoints."""
        if node not in self._capacity.nodes.aside:
            return
        for trial in [trial for trial, place in self._nodes.items() if place == node]:
            self._kill_worker(trial)
            self._coordinator.hand_back(trial)
        if self._capacity.hosts:
            self._capacity.hosts.end_hosts_on(node)

    def _kill_worker(self, trial: int) -> None:
        if actor := self._attempts[trial].temporary_state.ray_actor:
            ray.kill(actor)
        self._release(trial)


def placement_of(config: dict[str, Any]) -> tune.PlacementGroupFactory:
    """Reads from an attempt's config what it needs of a node, and on which nodes it may run."""
    bundle, nodes = config.get("resources", {"CPU": 1}), config.get("nodes", {})
    return tune.PlacementGroupFactory([bundle], bundle_label_selector=[nodes])


class AdapterScheduler(FIFOScheduler):
    """Passes every report to the adapter, and its decision back to Tune."""

    def __init__(self, adapter: TuneAdapter) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._adapter = adapter

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        self._adapter.added(trial, tune_controller)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        return self.CONTINUE if self._adapter.receive(trial, result) else self.STOP

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """Gives the newest attempt the worker that has just come free.

        For an older one Tune would end the worker that is starting for it, and in a busy search none would start.
        """
        newest = tune_controller.get_trials()[-1:]
        return next((trial for trial in newest if trial.status == Trial.PENDING), None)


class AdapterSteps(tune.Callback):
    def __init__(self, adapter: TuneAdapter) -> None:
        self._adapter = adapter

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self._adapter.step()
