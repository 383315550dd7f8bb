"""Artificial Rabbits Optimization as a Ray Tune searcher."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ray import cloudpickle
from ray.tune.result import DEFAULT_METRIC
from ray.tune.search import Searcher
from ray.tune.utils import flatten_dict

from aro_cluster.search import DEFAULT_POPULATION
from aro_cluster.search.rabbits import Candidate, RabbitSearch
from aro_cluster.search.space import Space
from aro_cluster.tune.domains import ParamSpace


class AROSearch(Searcher):
    """Searches `tune.*` domains for any trainable. No worker waits for a generation to end.

    Args:
        space: Nested dicts and lists of domains and constants. By default, the Tuner's `param_space`.
        metric: The result to optimise, from each trial's last report. By default, the `TuneConfig`'s.
        mode: "max" or "min". By default, the `TuneConfig`'s.
        budget: The number of trials. Set `num_samples` to -1, or to at least this.
        seed: Makes the search repeatable, given the same results in the same order.
        points_to_evaluate: Configs to try first. Parameters that one leaves out are drawn at random.
        population: The number of rabbits.
    """

    def __init__(
        self,
        space: Mapping[str, Any] | None = None,
        metric: str | None = None,
        mode: str | None = None,
        *,
        budget: int,
        seed: int | None = None,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        population: int = DEFAULT_POPULATION,
    ) -> None:
        super().__init__(metric=metric, mode=mode)
        self._budget, self._population = budget, population
        self._seed = secrets.randbits(64) if seed is None else seed
        self._points = list(points_to_evaluate or [])
        self._search: RabbitSearch | None = None
        self._trials: dict[str, int] = {}
        if space:
            self._set_space(space)

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        self._metric, self._mode = self._metric or metric, self._mode or mode
        if self._search is None:
            self._set_space(config)
            return True
        # False makes Tune refuse a `param_space` that has domains too.
        return not ParamSpace(config).parameters

    def suggest(self, trial_id: str) -> Any:
        if self._search is None:
            raise ValueError("AROSearch has no space. Pass it one, or give the Tuner a param_space.")
        candidate = self._start_next(self._search)
        if candidate is None:
            return self.FINISHED if self._is_over(self._search) else None
        self._trials[trial_id] = candidate.trial
        return self._config(candidate)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        trial = self._trials.pop(trial_id, None)
        if trial is not None and self._search is not None:
            score = None if error else flatten_dict(result or {}).get(self._metric or DEFAULT_METRIC)
            self._search.tell(trial, None if score is None else float(score) * (1 if self._mode == "max" else -1))

    def get_state(self) -> dict[str, Any]:
        return dict(vars(self))

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).write_bytes(cloudpickle.dumps(self.get_state()))

    def restore(self, checkpoint_path: str) -> None:
        self.set_state(cloudpickle.loads(Path(checkpoint_path).read_bytes()))

    def _set_space(self, space: Mapping[str, Any]) -> None:
        self._space = ParamSpace(space)
        self._search = RabbitSearch(
            Space(self._space.parameters),
            budget=self._budget,
            population=self._population,
            seed=self._seed,
            given=[self._space.values(point) for point in self._points],
        )

    def _start_next(self, search: RabbitSearch) -> Candidate | None:
        if self._mode not in ("max", "min"):
            raise ValueError('AROSearch needs mode "max" or "min". Pass it here or in the TuneConfig.')
        candidate = search.ask()
        if candidate:
            search.start(candidate)
        return candidate

    def _is_over(self, search: RabbitSearch) -> bool:
        """Asked when there is no trial to start. Each costs the same here, so there never will be."""
        return True

    def _config(self, candidate: Candidate) -> dict[str, Any]:
        return self._space.config(candidate.values)
