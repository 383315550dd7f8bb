"""Tune's searcher, scheduler and callback for one of our runs. Their state is the journal's."""

from typing import Any

import msgspec
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler

from aro_cluster.driver.assignments import assignment_of
from aro_cluster.driver.trial import AtCheckpoint
from aro_cluster.search.history import Candidate
from aro_cluster.search.search import Search
from aro_cluster.tune.messages import message_in
from aro_cluster.tune.searcher import AROSearch
from aro_cluster.tune.supervisor import Supervisor
from aro_cluster.tune.worker_deaths import survive_memory_kills
from aro_datasets.errors import AroError


class _NotSaved:
    """Tune pickles its searcher and callbacks for `Tuner.restore`. We resume from the journal instead."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class RunSearcher(_NotSaved, AROSearch):
    def __init__(self, supervisor: Supervisor) -> None:
        run = supervisor.coordinator.run
        super().__init__(mode="max", budget=run.budget)
        self._supervisor, self._search = supervisor, run.search

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Tune swallows what this hook raises, so the supervisor does the recording."""
        self._trials.pop(trial_id, None)

    def get_state(self) -> dict[str, Any]:
        return {}

    def _start_next(self, search: Search) -> Candidate | None:
        supervisor = self._supervisor
        if not self._trials:
            supervisor.step()  # With no trial alive, Tune polls here and takes no steps.
        # A suggestion that waits for a place goes stale.
        return supervisor.coordinator.next_trial() if len(self._trials) < supervisor.capacity.slots else None

    def _is_over(self, search: Search) -> bool:
        return search.finished  # Until then, a running trial may be handed back or leave budget unspent.

    def _config(self, candidate: Candidate) -> dict[str, Any]:
        coordinator, capacity, trial = self._supervisor.coordinator, self._supervisor.capacity, candidate.trial
        share = capacity.share
        assignment = assignment_of(coordinator.run, trial, share.threads, share.devices, bool(share.per_gpu))
        return {
            "trial": trial,
            "resources": share.request(coordinator.places(trial)),
            "nodes": capacity.selector,
            "hosts": capacity.hosts.name if capacity.hosts and share.per_gpu else None,
            "assignment": msgspec.json.encode(assignment).decode(),
        }


class RunScheduler(_NotSaved, FIFOScheduler):
    """A worker waits at its checkpoint until the decision is in the journal."""

    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._supervisor = supervisor

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        if self._supervisor.controller is None:
            self._supervisor.controller = tune_controller
            survive_memory_kills(tune_controller)
        self._supervisor.added(trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """The newest gets the worker that has just come free.

        For an older one Tune would end the worker that is starting for it, and in a busy search none would start.
        """
        newest = tune_controller.get_trials()[-1:]
        return next((trial for trial in newest if trial.status == Trial.PENDING), None)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        supervisor = self._supervisor
        if result.get("kind") != AtCheckpoint.__name__ or result.get("done") or not supervisor.is_current(trial):
            return self.CONTINUE
        message = message_in(result)
        assert isinstance(message, AtCheckpoint)
        try:
            if supervisor.coordinator.goes_on(message.if_stopped):
                return self.CONTINUE
        except AroError as error:
            supervisor.error = error
        supervisor.release(message.if_stopped.trial)
        return self.STOP


class Reports(_NotSaved, tune.Callback):
    """The supervisor acts between Tune's steps, where an error ends the search."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        self._supervisor.inbox.append((trial, message_in(result)))

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._supervisor.inbox.append((trial, None))

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self._supervisor.step()
