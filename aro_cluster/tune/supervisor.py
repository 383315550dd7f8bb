"""Between Tune's steps: passes on what workers report, and watches the trials, the cluster and the clock."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import ray
from ray.tune.experiment import Trial

from aro_cluster.driver.coordinator import Coordinator, check_time
from aro_cluster.driver.ownership import Ownership
from aro_cluster.driver.trial import Notice
from aro_cluster.driver.watchdog import Watchdog
from aro_cluster.run.heartbeat import TrialProgress
from aro_cluster.run.records import TrialEnded
from aro_cluster.run.spec import seconds_in
from aro_cluster.tune.capacity import Capacity
from aro_cluster.tune.cluster.repair import repair
from aro_cluster.tune.messages import Began, Damaged, Message, NodeFault
from aro_cluster.tune.worker_deaths import OUT_OF_MEMORY, cause_of_death
from aro_datasets.errors import AroError

_WATCH_SECONDS = 0.5
_MOST_REPAIRS = 3


class Supervisor:
    def __init__(self, ownership: Ownership, capacity: Capacity, on_step: Callable[[], None]) -> None:
        self._ownership, self._on_step = ownership, on_step
        self.capacity, self.coordinator = capacity, Coordinator(ownership, capacity.share.per_gpu or 1)
        self._watchdog = Watchdog(seconds_in(ownership.run.spec.hang_time))
        self._watched = time.monotonic()
        self._attempts: dict[int, Trial] = {}
        """Tune's present trial for each of ours. What an earlier attempt still says is ignored."""
        self._nodes: dict[int, str] = {}
        self._repairs: Counter[tuple[str, str]] = Counter()
        self.inbox: list[tuple[Trial, Message | None]] = []
        """None is the death of the worker."""
        self.error: AroError | None = None
        """From one of Tune's hooks, where Tune would bury it in an error of its own."""
        self.controller: Any = None

    def added(self, attempt: Trial) -> None:
        self._attempts[attempt.config["trial"]] = attempt

    def is_current(self, attempt: Trial) -> bool:
        return self._attempts.get(attempt.config["trial"]) is attempt

    def release(self, trial: int) -> str | None:
        """Its attempt is over. Returns the node that it ran on."""
        del self._attempts[trial]
        self._watchdog.forget(trial)
        return self._nodes.pop(trial, None)

    def step(self) -> None:
        if self.error:
            raise self.error
        inbox, self.inbox = self.inbox, []
        for attempt, message in inbox:
            if self.is_current(attempt):
                self._receive(attempt, message)
        self._ownership.check_stop()
        check_time(self._ownership.run)
        if (now := time.monotonic()) - self._watched >= _WATCH_SECONDS:
            self._watch_cluster()
            # During an outage, silent workers are only waiting for the store.
            self._watch_trials(now - self._watched if self._ownership.publisher.store_answers else 0)
            self._watched = now
        self._on_step()

    def _receive(self, attempt: Trial, message: Message | None) -> None:
        trial, coordinator = attempt.config["trial"], self.coordinator
        match message:
            case Began():
                self._nodes[trial] = message.node
                self._watchdog.began(trial, coordinator.run.length(trial))
                self._clear_if_aside(message.node)  # Tune may have placed it just before.
            case TrialProgress():
                self._watchdog.heard(trial)
                coordinator.progressed(message)
            case Notice():
                self._ownership.log.add(message.text)
            case TrialEnded():
                if (node := self.release(trial)) and not message.broke:
                    self.capacity.nodes.ended_a_trial(node)
                coordinator.ended(message)
            case Damaged():
                self.release(trial)
                self._repair(trial, message)
                coordinator.hand_back(trial)
            case NodeFault():
                self.release(trial)
                coordinator.hand_back(trial)
                self.capacity.blame(message)
                self._clear_if_aside(message.node)
                self._watch_cluster()
            case None:
                self._watch_cluster()
                self._worker_died(trial, cause_of_death(attempt))

    def _worker_died(self, trial: int, cause: str) -> None:
        capacity, coordinator = self.capacity, self.coordinator
        if cause is OUT_OF_MEMORY:
            self._ownership.log.add(f"The worker of trial {trial} died. {cause}")
        coordinator.worker_died(trial, cause, self.release(trial), capacity.nodes.lost)
        if capacity.hosts and trial in coordinator.run.ended:
            capacity.hosts.let_go(trial)

    def _repair(self, trial: int, damaged: Damaged) -> None:
        where = damaged.location, damaged.key
        self._repairs[where] += 1
        may_try = self._repairs[where] <= _MOST_REPAIRS * max(self.capacity.slots, 1)
        if not (may_try and repair(*where, self.capacity.nodes.usable)):
            raise AroError(f"A worker could not read what trial {trial} needs: {damaged.cause}")
        self._ownership.log.add(f"{'/'.join(where)} was damaged, and is restored from a node's cache.")

    def _watch_cluster(self) -> None:
        capacity = self.capacity
        before = capacity.share.request(), capacity.selector
        waiting = {trial: attempt for trial, attempt in self._attempts.items() if attempt.status == Trial.PENDING}
        capacity.update(self.coordinator.demand, bool(waiting))
        self.coordinator.per_gpu = capacity.share.per_gpu or 1
        if (capacity.share.request(), capacity.selector) != before or len(self._attempts) > capacity.slots:
            # The places that they wait for may no longer exist.
            for trial, attempt in waiting.items():
                self.release(trial)
                with redirect_stdout(None):  # Tune would announce it as completed.
                    self.controller.stop_trial(attempt)
                self.coordinator.hand_back(trial)

    def _watch_trials(self, seconds: float) -> None:
        for trial, silence in self._watchdog.tick(seconds).items():
            self._kill_worker(trial)
            if self.capacity.hosts:
                self.capacity.hosts.end_host_of(trial)
            self.coordinator.hung(trial, silence)

    def _clear_if_aside(self, node: str) -> None:
        """The node's trials go on elsewhere from their checkpoints."""
        if node not in self.capacity.nodes.aside:
            return
        for trial in [trial for trial, place in self._nodes.items() if place == node]:
            self._kill_worker(trial)
            self.coordinator.hand_back(trial)
        if self.capacity.hosts:
            self.capacity.hosts.end_hosts_on(node)

    def _kill_worker(self, trial: int) -> None:
        if actor := self._attempts[trial].temporary_state.ray_actor:
            ray.kill(actor)
        self.release(trial)
