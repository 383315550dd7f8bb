"""Other tuners, through their own libraries. Each starts at the defaults, and none knows its budget."""

import tempfile
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import optuna
from contenders.peer import import_offline
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import CmaEsSampler, GPSampler, RandomSampler, TPESampler

from aro_cluster.search.space import Parameter
from tuners.clock import Trial
from tuners.problems import EPOCHS, Problem, Values

_RUNGS = (6, 18)
_SAMPLERS = {
    "random": lambda seed: RandomSampler(seed=seed),
    "cma-es": lambda seed: CmaEsSampler(seed=seed, consider_pruned_trials=True, warn_independent_sampling=False),
    "tpe": lambda seed: TPESampler(seed=seed),
    "tpe-independent": lambda seed: TPESampler(seed=seed, multivariate=False),
    "gp": lambda seed: GPSampler(seed=seed),
}
PEERS = ("ultralytics", *(name + asha for name in _SAMPLERS for asha in ("", "+asha")))


class Peer(ABC):
    def __init__(self, problem: Problem, budget: int) -> None:
        self._problem, self._epochs_left = problem, budget * EPOCHS
        self._costs: list[float] = []

    def suggest(self) -> Values | None:
        if self._epochs_left <= 0:  # A result that comes after the budget does not count.
            return None
        values = self._suggest()
        self._costs.append(self._problem.cost(values))
        self._epochs_left -= EPOCHS * self._costs[-1]
        return values

    @abstractmethod
    def _suggest(self) -> Values: ...


def distribution_of(parameter: Parameter) -> BaseDistribution:
    if parameter.choices is not None:
        return CategoricalDistribution(parameter.choices)
    if parameter.integer:
        return IntDistribution(int(parameter.low), int(parameter.high), parameter.log)
    return FloatDistribution(parameter.low, parameter.high, parameter.log)


class Optuna(Peer):
    def __init__(self, problem: Problem, budget: int, seed: int, name: str) -> None:
        super().__init__(problem, budget)
        sampler, _, self._asha = name.partition("+")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        pruner = optuna.pruners.SuccessiveHalvingPruner(_RUNGS[0], _RUNGS[1] // _RUNGS[0])
        self._study = optuna.create_study(direction="maximize", sampler=_SAMPLERS[sampler](seed), pruner=pruner)
        self._study.enqueue_trial(problem.defaults)
        self._distributions = {each.name: distribution_of(each) for each in problem.space.parameters}
        self._trials: list[optuna.Trial] = []
        # GPSampler ignores pruned trials and would suggest them again. Ray Tune tells it their last score.
        self._learns_from_pruned = sampler != "gp"

    def _suggest(self) -> Values:
        self._trials.append(self._study.ask(self._distributions))
        return self._trials[-1].params

    def goes_on(self, trial: int, curve: Sequence[float]) -> bool:
        asked, score = self._trials[trial], float(curve[-1])
        if len(curve) == EPOCHS:
            self._study.tell(asked, score)
        elif self._asha and len(curve) in _RUNGS:
            asked.report(score, len(curve))
            if asked.should_prune():
                if self._learns_from_pruned:
                    self._study.tell(asked, state=optuna.trial.TrialState.PRUNED)
                else:
                    self._study.tell(asked, score)
                self._epochs_left += (EPOCHS - len(curve)) * self._costs[trial]
                return False
        return True


@cache
def _ultralytics_tuner() -> type:
    with tempfile.TemporaryDirectory() as settings:
        import_offline(settings, 1)
        from ultralytics.engine.tuner import Tuner
    return Tuner


class Ultralytics(Peer):
    """Ultralytics' `Tuner._mutate`, in the unit cube. That gives it log scales, which its own space lacks."""

    def __init__(self, problem: Problem, budget: int, seed: int) -> None:
        super().__init__(problem, budget)
        origin = {f"axis{axis}": unit for axis, unit in problem.space.encode_known(problem.defaults).items()}
        self._rng, self._asked, self._results = np.random.default_rng(seed), [], []
        self._tuner = tuner = object.__new__(_ultralytics_tuner())
        tuner.space, tuner.args, tuner.mongodb = dict.fromkeys(origin, (0, 1)), SimpleNamespace(**origin), None
        # As its distributed mode does, workers that start before any result mutate the defaults.
        tuner._load_local_results = lambda: self._results or [{"hyperparameters": origin}] * bool(self._asked)

    def _suggest(self) -> Values:
        with mock.patch("numpy.random.default_rng", return_value=self._rng):
            self._asked.append(self._tuner._mutate())
        return self._problem.space.decode(self._asked[-1].values())

    def goes_on(self, trial: int, curve: Sequence[float]) -> bool:
        if len(curve) == EPOCHS:
            self._results.append({"fitness": curve[-1], "hyperparameters": self._asked[trial]})
        return True


def peer_named(name: str, problem: Problem, budget: int, seed: int) -> Optuna | Ultralytics:
    return Ultralytics(problem, budget, seed) if name == "ultralytics" else Optuna(problem, budget, seed, name)


def answers(trials: Sequence[Trial], problem: Problem) -> list[tuple[float, float]]:
    """The trainings spent and the regret, each time that a full training sets a record.

    Costs add up in the order of starting, so a prefix is the run that a smaller budget would have had.
    """
    spent, record, found = 0, -np.inf, [(0.0, problem.regret(problem.defaults))]
    for trial in trials:
        spent += trial.epochs * problem.cost(trial.values)
        if trial.epochs == EPOCHS and trial.curve[-1] > record:
            record = trial.curve[-1]
            found.append((spent / EPOCHS, problem.regret(trial.values)))
    return [(round(cost, 2), round(regret, 2)) for cost, regret in found]
