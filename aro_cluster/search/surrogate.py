"""The model that guides the moves, stops trials and ranks the finalists. It depends on the history alone."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from aro_cluster.search.gaussian_process import Kernel, Points, Posterior, fit_kernel
from aro_cluster.search.history import NO_RESULT, History
from aro_cluster.search.space import Array

_MOST_TRIALS, _MOST_FITTED = 150, 100
_MOST_PENDING = 128
_REFIT_GROWTH = 1.25
_COMPRESSION = 2.0
"""Scores more than this many spreads below the best count less and less."""
_LARGEST_RATIO, _REPLACED_RATIO = 20.0, 2.0
"""If a score lies over 20 times as far below the best as the one above it, that counts as twice as far."""
_FARTHEST = 100.0
"""Spreads below the best, beyond which all scores are equally bad."""


@dataclass(frozen=True)
class Forecast:
    """What the model predicts from the history as it is now."""

    surrogate: "Surrogate"
    posterior: Posterior
    reached: NDArray[np.intp]
    """Each row's last stage with a score, or -1."""

    def expected(self, positions: Array) -> Array:
        """Predicts the scores at the latest stage that any trial has reached, on the model's own scale."""
        return self.posterior.mean(self.surrogate.features(positions), self._longest)

    def optimistic(self, positions: Array, deviations: float, *, at_first_stage: bool = False) -> Array:
        """Returns `expected` plus that many standard deviations.

        With `at_first_stage`, they are those of the first stage: what a trial stopped there would find out.
        """
        spread_stage = self.surrogate.stages[0] if at_first_stage else self._longest
        return self.posterior.optimistic(
            self.surrogate.features(positions), self._longest, deviations, spread_stage
        )

    @property
    def _longest(self) -> float:
        return float(self.surrogate.stages[self.reached.max()])


class Surrogate:
    """Fits a Gaussian process to a history's scores."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.stages = np.log(np.array(history.stages) / history.stages[-1])
        self.origin = np.full(len(history.space), 0.5) if history.origin is None else history.origin
        self._fitted: tuple[int, Kernel] | None = None

    def features(self, positions: Array) -> Array:
        """Returns the model's inputs for these positions, as offsets from the origin's."""
        features = self._history.space.features(np.vstack([self.origin, positions]))
        return features[1:] - features[0]

    def forecast(self, *, with_running: bool = False) -> Forecast:
        """Conditions the model on the history, which must have an observation.

        With `with_running`, the variance is also lowered where trials are under way.
        """
        history = self._history
        scores = history.scores()
        rows, stages, targets = _training_set(scores, _MOST_TRIALS)
        reached = np.where((scores == NO_RESULT).any(1), -1, _last_stages(scores))
        if with_running:
            running = np.array(sorted(history.running)[-_MOST_PENDING:], np.intp)
            rows = np.r_[rows, running]
            stages = np.r_[stages, np.where(reached[running] < 0, 0, reached.max())]
        return Forecast(self, Posterior(self._kernel(), self._points(rows, stages), targets), reached)

    def _kernel(self) -> Kernel:
        """Fits the kernel to a prefix of the observations, so that a resumed search gets the same one."""
        size = 1
        while (larger := math.ceil(size * _REFIT_GROWTH)) <= len(self._history.observations):
            size = larger
        if not self._fitted or self._fitted[0] != size:
            rows, stages, targets = _training_set(self._history.scores(size), _MOST_FITTED)
            self._fitted = size, fit_kernel(self._points(rows, stages), targets, self._history.space.owners)
        return self._fitted[1]

    def _points(self, rows: NDArray[np.intp], stages: NDArray[np.intp]) -> Points:
        return Points(self.features(self._history.positions()[rows]), self.stages[stages], rows)


def _last_stages(scores: Array) -> NDArray[np.intp]:
    return np.where(np.isnan(scores), -1, np.arange(scores.shape[1])).max(1)


def _training_set(scores: Array, most: int) -> tuple[NDArray[np.intp], NDArray[np.intp], Array]:
    """The rows, stages and targets of each trial's first and latest score.

    A long search keeps its best trials and an even spread of the rest.
    """
    targets = _targets(scores)
    last = _last_stages(targets)
    rows = np.flatnonzero(last >= 0)
    if len(rows) > most:
        half, rows = most // 2, rows[np.argsort(-targets[rows, last[rows]] - last[rows], kind="stable")]
        rows = np.r_[rows[:half], rows[np.linspace(half, len(rows) - 1, half, dtype=np.intp)]]
    first = np.isnan(targets[rows]).argmin(1)
    further = rows[last[rows] > first]
    rows, stages = np.r_[rows, further], np.r_[first, last[further]]
    return rows, stages, targets[rows, stages]


def _targets(scores: Array) -> Array:
    """Puts each stage's scores on a scale of its own, since early scores may be a tenth of the last.

    A trial that broke counts as the worst at the first stage.
    """
    broken = (scores == NO_RESULT).any(1)
    targets = np.where(broken[:, None], np.nan, scores)
    for column in targets.T:
        if (reached := ~np.isnan(column)).any():
            column[reached] = -np.log1p(_shortfalls(column[reached]) / _COMPRESSION)
    targets[broken, 0] = np.nanmin(targets, initial=-0.5)
    seen = targets[~np.isnan(targets)]
    return (targets - seen.mean()) / (seen.std() or 1)


def _shortfalls(scores: Array) -> Array:
    """Measures how far each score lies below the best, in spreads: the median's distance, or else the worst's.

    Huge gaps are narrowed, or huge losses would leave no difference among the other scores.
    """
    levels, level_of = np.unique(scores.max() / 2 - scores / 2, return_inverse=True)  # Halves cannot overflow.
    with np.errstate(over="ignore"):
        factors = levels[2:] / levels[1:-1]
        levels = np.r_[
            0, 1, np.cumprod(np.where(factors > _LARGEST_RATIO, _REPLACED_RATIO, factors)).clip(max=1e300)
        ]
    gaps = levels[level_of]
    return np.minimum(gaps / (np.median(gaps) or gaps.max() or 1), _FARTHEST)
