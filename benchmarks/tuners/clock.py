"""Workers that train simulated trials, each at its own pace."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tuners.problems import EPOCHS, Problem, Values


@dataclass
class Trial:
    values: Values
    curve: np.ndarray
    epoch_seconds: float
    epochs: int = 0


class Tuner(Protocol):
    """What the workers ask of a tuner. Trials are numbered from 0, in the order in which they were suggested."""

    def suggest(self) -> Values | None:
        """The next trial's settings, or None while the budget has no room."""

    def goes_on(self, trial: int, curve: Sequence[float]) -> bool:
        """Whether the trial trains another epoch. The answer after its last is ignored."""


def simulate(tuner: Tuner, problem: Problem, workers: int, seed: Sequence[int]) -> list[Trial]:
    trials: list[Trial] = []
    due: list[tuple[float, int]] = []

    def fill(now: float) -> None:
        while len(due) < workers and (values := tuner.suggest()) is not None:
            rng = np.random.default_rng([*seed, len(trials)])
            trials.append(Trial(values, problem.train(values, rng), rng.uniform(0.8, 1.25)))
            heapq.heappush(due, (now + trials[-1].epoch_seconds, len(trials) - 1))

    fill(0.0)
    while due:
        now, number = heapq.heappop(due)
        trial = trials[number]
        trial.epochs += 1
        if tuner.goes_on(number, trial.curve[: trial.epochs]) and trial.epochs < EPOCHS:
            heapq.heappush(due, (now + trial.epoch_seconds, number))
        else:
            fill(now)
    return trials
