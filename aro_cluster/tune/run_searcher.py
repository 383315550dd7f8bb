"""`AROSearch` for one of our runs: its population is the journal's, and its results go there."""

from collections.abc import Callable
from typing import Any

import msgspec
from ray import tune
from ray.tune.experiment import Trial

from aro_cluster.objectives import Assignment
from aro_cluster.run.coordinator import Coordinator
from aro_cluster.run.heartbeat import TrialProgress
from aro_cluster.run.records import TrialEnded
from aro_cluster.run.state import Run
from aro_cluster.search.rabbits import Candidate, RabbitSearch
from aro_cluster.tune.resources import Share
from aro_cluster.tune.searcher import AROSearch
from aro_datasets.errors import AroError

_MAX_CAUSE = 400


def assignment_of(run: Run, trial: int, seed: int, values: dict[str, Any], share: Share) -> Assignment:
    spec = run.spec
    return Assignment(
        trial, seed, values, spec.epochs, spec.fitness, share.threads, run.search.budget / share.devices
    )


class _NotSaved:
    """Tune pickles its searcher and callbacks for `Tuner.restore`. We resume from the journal instead."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class RunSearcher(_NotSaved, AROSearch):
    def __init__(self, coordinator: Coordinator, share: Share) -> None:
        super().__init__(mode="max", budget=coordinator.run.search.budget)
        self._coordinator, self._share = coordinator, share
        self._search = coordinator.run.search

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Tune swallows what this hook raises, so `Reports` does the recording."""
        del self._trials[trial_id]

    def get_state(self) -> dict[str, Any]:
        return {}

    def _start_next(self, search: RabbitSearch) -> Candidate | None:
        return self._coordinator.next_trial()

    def _is_over(self, search: RabbitSearch) -> bool:
        return search.finished  # Until then, a running trial may be handed back or leave budget unspent.

    def _config(self, candidate: Candidate) -> dict[str, Any]:
        run, trial = self._coordinator.run, candidate.trial
        assignment = assignment_of(run, trial, run.started[trial].seed, run.values(trial), self._share)
        places = self._coordinator.places(trial)
        return {"trial": trial, "places": places, "assignment": msgspec.json.encode(assignment).decode()}


class Reports(_NotSaved, tune.Callback):
    """Passes on what workers report. It acts between Tune's steps, where an error ends the search."""

    def __init__(self, coordinator: Coordinator, on_step: Callable[[], None]) -> None:
        self._coordinator, self._on_step = coordinator, on_step
        self._inbox: list[tuple[int, dict[str, Any] | str]] = []

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        self._inbox.append((trial.config["trial"], result))

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._inbox.append((trial.config["trial"], " ".join(str(trial.get_error()).split())[-_MAX_CAUSE:]))

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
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
            else:
                coordinator.progressed(msgspec.json.decode(report["progress"], type=TrialProgress))
        self._on_step()
