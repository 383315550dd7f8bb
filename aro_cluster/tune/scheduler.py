"""Early stopping as a Ray Tune scheduler."""

from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler

from aro_cluster.tune.searcher import AROSearch, MemorySearch


class AROScheduler(FIFOScheduler):
    """Stops the trials that the model of the Tuner's `AROSearch` forecasts to lose.

    The searcher's budget then counts trainings of `max_t`, and what a stopped trial saves goes to later ones.

    Args:
        max_t: The length of a full training. Trials end there.
        time_attr: The result that counts a trial's epochs.
    """

    def __init__(self, max_t: int, time_attr: str = "training_iteration") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        if max_t < 1:
            raise ValueError("max_t must be at least 1.")
        self._max_t, self._time_attr = max_t, time_attr

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        _search_of(tune_controller).count_epochs(self._max_t, self._time_attr)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        return self.CONTINUE if _search_of(tune_controller).goes_on(trial.trial_id, result) else self.STOP

    def debug_string(self) -> str:
        return "Using AROScheduler."


def _search_of(tune_controller: Any) -> MemorySearch:
    """Finds the Tuner's search. A kept reference would not do: `Tuner.restore` would give it a copy."""
    searcher = tune_controller.search_alg
    while hasattr(searcher, "searcher"):
        searcher = searcher.searcher
    if not isinstance(searcher, AROSearch):
        raise ValueError("AROScheduler needs an AROSearch as the TuneConfig's search_alg.")
    return searcher.source
