"""Artificial Rabbits Optimization as a Ray Tune searcher."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ray import cloudpickle
from ray.tune.result import DEFAULT_METRIC, DONE
from ray.tune.search import Searcher
from ray.tune.utils import flatten_dict

from aro_cluster.search import DEFAULT_POPULATION, StrategyName
from aro_cluster.search.history import Candidate
from aro_cluster.search.search import STRATEGIES, Search
from aro_cluster.search.space import Space
from aro_cluster.search.stopping import checkpoints_for
from aro_cluster.tune.domains import ParamSpace


class AROSearch(Searcher):
    """Searches `tune.*` domains for any trainable. No worker waits for a generation to end.

    Args:
        space: Nested dicts and lists of domains and constants. By default, the Tuner's `param_space`.
        metric: The result to optimise, from each trial's last report. By default, the `TuneConfig`'s.
        mode: "max" or "min". By default, the `TuneConfig`'s.
        budget: The number of trials, or with `AROScheduler` of full trainings' worth. Set `num_samples` to -1.
        seed: Makes the search repeatable, given the same results in the same order.
        points_to_evaluate: Configs to try first. Parameters that one leaves out are drawn at random.
        population: The number of rabbits.
        strategy: "aro" is guided by a model, and "aro-paper" is as published. Or "random", or "tpe" with Optuna.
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
        strategy: StrategyName = "aro",
    ) -> None:
        super().__init__(metric=metric, mode=mode)
        if strategy not in STRATEGIES:
            raise ValueError(f"strategy must be one of {list(STRATEGIES)}, not {strategy!r}.")
        self._budget, self._population, self._strategy = budget, population, strategy
        self._time_attr: str | None = None
        self._seed = secrets.randbits(64) if seed is None else seed
        self._points = list(points_to_evaluate or [])
        self._search: Search | None = None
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
            flat = flatten_dict(result or {})
            cost = min(int(flat[self._time_attr]), self._search.epochs) if self._time_attr in flat else None
            self._search.tell(trial, None if error else self._score(flat), cost)

    def count_epochs(self, epochs: int, time_attr: str) -> None:
        """For `AROScheduler`, which Tune introduces only after the first suggestion."""
        if self._time_attr is None and self._search is not None:
            self._time_attr, begun = time_attr, self._search.running.values()
            self._search = self._new_search(epochs)
            for candidate in begun:
                self._search.start(candidate)

    def goes_on(self, trial_id: str, result: dict[str, Any]) -> bool:
        """For `AROScheduler`. A trial that reports seldom is judged at its first result past a checkpoint."""
        search, trial = self._search, self._trials.get(trial_id)
        if search is None or trial is None or self._time_attr is None or self._time_attr not in result:
            return True
        epoch, score = int(result[self._time_attr]), self._score(result)
        if epoch >= search.epochs:
            return False
        for checkpoint in search.checkpoints:
            # The last result of a trainable that has ended is final, however early.
            if (
                checkpoint <= epoch
                and score is not None
                and not result.get(DONE)
                and search.awaits(trial, checkpoint)
            ):
                search.observe(trial, checkpoint, score)
                if not search.goes_on(trial, checkpoint):
                    search.tell(self._trials.pop(trial_id), None, epoch, stopped=True)
                    return False
        return True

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
        self._search = self._new_search(epochs=1)

    def _new_search(self, epochs: int) -> Search:
        return Search(
            Space(self._space.parameters),
            budget=self._budget,
            population=self._population,
            seed=self._seed,
            given=[self._space.values(point) for point in self._points],
            strategy=STRATEGIES[self._strategy],
            epochs=epochs,
            checkpoints=checkpoints_for(epochs),
        )

    def _score(self, flat_result: Mapping[str, Any]) -> float | None:
        score = flat_result.get(self._metric or DEFAULT_METRIC)
        return None if score is None else float(score) * (1 if self._mode == "max" else -1)

    def _start_next(self, search: Search) -> Candidate | None:
        if self._mode not in ("max", "min"):
            raise ValueError('AROSearch needs mode "max" or "min". Pass it here or in the TuneConfig.')
        candidate = search.ask()
        if candidate:
            search.start(candidate)
        return candidate

    def _is_over(self, search: Search) -> bool:
        """Asked when there is no trial to start. Where each costs the same, there never will be."""
        return search.finished or self._time_attr is None

    def _config(self, candidate: Candidate) -> dict[str, Any]:
        return self._space.config(candidate.values)
