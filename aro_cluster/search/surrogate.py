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
_CLIFF, _STEP = 20.0, 2.0
"""Where a score lies this many times as far below the best as the one above it, the factor counts as the step."""
_FARTHEST = 100.0
"""Spreads below the best, beyond which all scores are equally bad."""


@dataclass(frozen=True)
class Belief:
    surrogate: "Surrogate"
    posterior: Posterior
    reached: NDArray[np.intp]
    """Each row's last stage with a score, or -1."""

    def expected(self, positions: Array) -> Array:
        """At the longest stage seen, on the model's own scale."""
        return self.posterior.mean(self.surrogate.features(positions), self._longest)

    def optimistic(self, positions: Array, deviations: float, *, cheaply: bool = False) -> Array:
        """With `cheaply`, only the doubt that a trial stopped at its first checkpoint would remove."""
        doubt_at = self.surrogate.stages[0] if cheaply else self._longest
        return self.posterior.optimistic(self.surrogate.features(positions), self._longest, deviations, doubt_at)

    @property
    def _longest(self) -> float:
        return float(self.surrogate.stages[self.reached.max()])


class Surrogate:
    def __init__(self, history: History) -> None:
        self._history = history
        self.stages = np.log(np.array(history.stages) / history.stages[-1])
        self.origin = np.full(len(history.space), 0.5) if history.origin is None else history.origin
        self._fitted: tuple[int, Kernel] | None = None

    def features(self, positions: Array) -> Array:
        features = self._history.space.features(np.vstack([self.origin, positions]))
        return features[1:] - features[0]

    def belief(self, *, with_running: bool = False) -> Belief:
        """There must be an observation. With `with_running`, less doubt is left where trials are under way."""
        history = self._history
        scores = history.scores()
        rows, stages, targets = _training_set(scores, _MOST_TRIALS)
        reached = np.where((scores == NO_RESULT).any(1), -1, _last_stages(scores))
        if with_running:
            running = np.array(sorted(history.running)[-_MOST_PENDING:], np.intp)
            rows = np.r_[rows, running]
            stages = np.r_[stages, np.where(reached[running] < 0, 0, reached.max())]
        return Belief(self, Posterior(self._kernel(), self._points(rows, stages), targets), reached)

    def _kernel(self) -> Kernel:
        """Fitted to a prefix of the observations, so a resumed search has the kernel that it had before."""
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
    """Each stage on its own scale, since a detector's early scores may be a tenth of its last.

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
    """How far each lies below the best, in spreads: the median's distance, or else the worst's.

    Cliffs become steps, or huge losses would leave no difference among the other scores.
    """
    levels, level_of = np.unique(scores.max() / 2 - scores / 2, return_inverse=True)  # Halves cannot overflow.
    with np.errstate(over="ignore"):
        factors = levels[2:] / levels[1:-1]
        levels = np.r_[0, 1, np.cumprod(np.where(factors > _CLIFF, _STEP, factors)).clip(max=1e300)]
    gaps = levels[level_of]
    return np.minimum(gaps / (np.median(gaps) or gaps.max() or 1), _FARTHEST)
