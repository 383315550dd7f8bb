"""The searcher and scheduler of one of our runs: their state is the journal's, and results go there."""

from collections.abc import Callable
from typing import Any

import msgspec
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.result import DONE
from ray.tune.schedulers import FIFOScheduler

from aro_cluster.run.assignments import assignment_of
from aro_cluster.run.coordinator import Coordinator
from aro_cluster.run.heartbeat import TrialProgress
from aro_cluster.run.records import TrialEnded
from aro_cluster.search.history import Candidate
from aro_cluster.search.search import Search
from aro_cluster.tune.resources import Share
from aro_cluster.tune.searcher import AROSearch
from aro_datasets.errors import AroError

_MAX_CAUSE = 400


class _NotSaved:
    """Tune pickles its searcher and callbacks for `Tuner.restore`. We resume from the journal instead."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class RunSearcher(_NotSaved, AROSearch):
    def __init__(self, coordinator: Coordinator, share: Share) -> None:
        super().__init__(mode="max", budget=coordinator.run.budget)
        self._coordinator, self._share = coordinator, share
        self._search = coordinator.run.search

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Tune swallows what this hook raises, so `Reports` does the recording."""
        del self._trials[trial_id]

    def get_state(self) -> dict[str, Any]:
        return {}

    def _start_next(self, search: Search) -> Candidate | None:
        return self._coordinator.next_trial()

    def _is_over(self, search: Search) -> bool:
        return search.finished  # Until then, a running trial may be handed back or leave budget unspent.

    def _config(self, candidate: Candidate) -> dict[str, Any]:
        run, trial = self._coordinator.run, candidate.trial
        assignment = assignment_of(run, trial, self._share.threads, self._share.devices)
        places = self._coordinator.places(trial)
        return {"trial": trial, "places": places, "assignment": msgspec.json.encode(assignment).decode()}


class RunScheduler(_NotSaved, FIFOScheduler):
    """A worker waits at its checkpoint until the decision is in the journal."""

    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._coordinator = coordinator
        self.error: AroError | None = None
        """Tune would bury it in an error of its own, so `Reports` raises it."""

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        if "checkpoint" not in result or result.get(DONE):
            return self.CONTINUE
        try:
            if self._coordinator.goes_on(msgspec.json.decode(result["checkpoint"], type=TrialEnded)):
                return self.CONTINUE
        except AroError as error:
            self.error = error
        return self.STOP


class Reports(_NotSaved, tune.Callback):
    """Passes on what workers report. It acts between Tune's steps, where an error ends the search."""

    def __init__(self, coordinator: Coordinator, scheduler: RunScheduler, on_step: Callable[[], None]) -> None:
        self._coordinator, self._scheduler, self._on_step = coordinator, scheduler, on_step
        self._inbox: list[tuple[int, dict[str, Any] | str]] = []

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        self._inbox.append((trial.config["trial"], result))

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._inbox.append((trial.config["trial"], " ".join(str(trial.get_error()).split())[-_MAX_CAUSE:]))

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        if self._scheduler.error:
            raise self._scheduler.error
        coordinator = self._coordinator
        inbox, self._inbox = self._inbox, []
        for trial, report in inbox:
            if trial in coordinator.run.ended:
                continue
            if isinstance(report, str):
                coordinator.worker_died(trial, report)
            elif "unreachable" in report:
                raise AroError(
                    f"A worker could not read what trial {trial} needs: {report['unreachable']}\n"
                    "Every node must reach the run and its shards. Use `aro resume` once they do, "
                    "or, if the data has moved, repeat the `aro search` command with the new --data."
                )
            elif "ended" in report:
                coordinator.ended(msgspec.json.decode(report["ended"], type=TrialEnded))
            elif "progress" in report:
                coordinator.progressed(msgspec.json.decode(report["progress"], type=TrialProgress))
        coordinator.check_time()
        self._on_step()
