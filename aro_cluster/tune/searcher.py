"""Our Ray Tune searcher. `aro search` gives it a stored run's trials, and `AROSearch` a search in memory."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ray import cloudpickle
from ray.tune.result import DEFAULT_METRIC, DONE
from ray.tune.search import Searcher
from ray.tune.utils import flatten_dict

from aro_cluster.search import DEFAULT_POPULATION, StrategyName
from aro_cluster.search.search import STRATEGIES, Search
from aro_cluster.search.space import Space
from aro_cluster.search.stopping import stop_epochs_for
from aro_cluster.tune.domains import ParamSpace


class TrialSource(Protocol):
    """Proposes trials and learns how they ended, by Tune's ids."""

    @property
    def finished(self) -> bool:
        """Whether it will never propose another. Read only when `ask` has given none."""

    def ask(self, trial_id: str) -> dict[str, Any] | None:
        """Returns a trial's config, or None if there is none to start now."""

    def tell(self, trial_id: str, result: Mapping[str, Any], failed: bool) -> None:
        """Takes the last result of a trial that has ended, flattened."""


class AskTellSearcher[Source: TrialSource](Searcher):
    """Gives Tune the trials of a source."""

    def __init__(self, source: Source, metric: str | None = None, mode: str | None = None) -> None:
        super().__init__(metric=metric, mode=mode)
        self.source = source

    def suggest(self, trial_id: str) -> Any:
        return self.source.ask(trial_id) or (self.FINISHED if self.source.finished else None)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        self.source.tell(trial_id, flatten_dict(result or {}), error)

    def get_state(self) -> dict[str, Any]:
        return dict(vars(self))

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).write_bytes(cloudpickle.dumps(self.get_state()))

    def restore(self, checkpoint_path: str) -> None:
        self.set_state(cloudpickle.loads(Path(checkpoint_path).read_bytes()))


@dataclass
class MemorySearch:
    """The trials of a plain Tuner, from a search that lives in memory. `AROSearch` explains the fields."""

    metric: str | None
    mode: str | None
    budget: int
    seed: int
    points: list[Mapping[str, Any]]
    population: int
    strategy: StrategyName
    search: Search | None = None
    _time_attr: str | None = None
    _trials: dict[str, int] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        # Without a scheduler every trial costs the same, so none can leave budget for another.
        return self._time_attr is None or (self.search is not None and self.search.finished)

    def set_space(self, space: Mapping[str, Any]) -> None:
        self._space = ParamSpace(space)
        self.search = self._new_search(epochs=1)

    def ask(self, trial_id: str) -> dict[str, Any] | None:
        if self.search is None:
            raise ValueError("AROSearch has no space. Pass it one, or give the Tuner a param_space.")
        if self.mode not in ("max", "min"):
            raise ValueError('AROSearch needs mode "max" or "min". Pass it here or in the TuneConfig.')
        if not (candidate := self.search.ask()):
            return None
        self.search.start(candidate)
        self._trials[trial_id] = candidate.trial
        return self._space.config(candidate.values)

    def tell(self, trial_id: str, result: Mapping[str, Any], failed: bool) -> None:
        trial = self._trials.pop(trial_id, None)
        if trial is not None and self.search is not None:
            epoch = result.get(self._time_attr) if self._time_attr else None
            cost = None if epoch is None else min(int(epoch), self.search.epochs)
            self.search.tell(trial, None if failed else self._score(result), cost)

    def count_epochs(self, epochs: int, time_attr: str) -> None:
        """Counts the budget in epochs from now on. Tune introduces a scheduler only after the first suggestion."""
        if self._time_attr is None and self.search is not None:
            self._time_attr, begun = time_attr, self.search.running.values()
            self.search = self._new_search(epochs)
            for candidate in begun:
                self.search.start(candidate)

    def goes_on(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Decides whether a trial goes on. If it skips a deciding epoch, its next result counts for it."""
        search, trial = self.search, self._trials.get(trial_id)
        if search is None or trial is None or self._time_attr is None or self._time_attr not in result:
            return True
        epoch, score = int(result[self._time_attr]), self._score(result)
        if epoch >= search.epochs:
            return False
        if score is None or result.get(DONE):  # The last result of a trainable is final, however early.
            return True
        for stop_epoch in search.stop_epochs:
            if stop_epoch <= epoch and search.awaits(trial, stop_epoch):
                search.observe(trial, stop_epoch, score)
                if not search.goes_on(trial, stop_epoch):
                    search.tell(self._trials.pop(trial_id), None, epoch, stopped=True)
                    return False
        return True

    def _new_search(self, epochs: int) -> Search:
        return Search(
            Space(self._space.parameters),
            budget=self.budget,
            population=self.population,
            seed=self.seed,
            given=[self._space.values(point) for point in self.points],
            strategy=STRATEGIES[self.strategy],
            epochs=epochs,
            stop_epochs=stop_epochs_for(epochs),
        )

    def _score(self, result: Mapping[str, Any]) -> float | None:
        score = result.get(self.metric or DEFAULT_METRIC)
        return None if score is None else float(score) * (1 if self.mode == "max" else -1)


class AROSearch(AskTellSearcher[MemorySearch]):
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
        if strategy not in STRATEGIES:
            raise ValueError(f"strategy must be one of {list(STRATEGIES)}, not {strategy!r}.")
        seed, points = secrets.randbits(64) if seed is None else seed, list(points_to_evaluate or [])
        super().__init__(MemorySearch(metric, mode, budget, seed, points, population, strategy), metric, mode)
        if space:
            self.source.set_space(space)

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        source = self.source
        source.metric, source.mode = self._metric, self._mode = self._metric or metric, self._mode or mode
        if source.search is None:
            source.set_space(config)
            return True
        # False makes Tune refuse a `param_space` that has domains too.
        return not ParamSpace(config).parameters

    def set_state(self, state: dict[str, Any]) -> None:
        """Also opens what 0.3.0 saved, where the source's fields were the searcher's own."""
        if "source" not in state:
            names = "metric", "mode", "budget", "seed", "points", "population", "strategy", "search"
            state = dict(state, source=MemorySearch(*(state[f"_{name}"] for name in names)))
            vars(state["source"]).update({name: state.get(name) for name in ("_time_attr", "_trials", "_space")})
        super().set_state(state)
