"""A Gaussian process over settings and stages of training.

Its kernel is a Matern-5/2 with a length for each parameter, times a correlation that falls with the distance
between stages. Each stage has its own level, and scores tend to fall away from the origin, at a learned rate.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky, lapack
from scipy.optimize import minimize

from aro_cluster.search.space import Array

# Log-normal priors, as the median and the log's standard deviation. Lengths grow with the root of the dimensions.
_LENGTH, _SIGNAL, _FADING, _NOISE = (0.2, 1.0), (1.0, 1.0), (0.2, 1.0), (0.04, 1.5)
_FALL = (0.4, 0.5)
"""The mean and standard deviation of the fall for each squared unit of distance from the origin."""
_SEED_SHARE = 0.6
"""The share of the noise that is the same at all stages of a trial."""
_FIT_STEPS = 10


class Points(NamedTuple):
    """The inputs of the process, a row for each score."""

    features: Array
    """Offsets from the origin."""
    stage: Array
    """The logarithm of the share of the training."""
    trial: NDArray[np.intp]


@dataclass(frozen=True)
class Kernel:
    """The covariance function, with its fitted constants."""

    lengths: Array
    """One for each feature."""
    signal: float
    fading: float
    noise: float

    def over_settings(self, a: Array, b: Array) -> tuple[Array, Array]:
        """The covariance, and its fall with half the squared distance."""
        a, b = a / self.lengths, b / self.lengths
        distance = np.sqrt(5 * np.maximum(_squares(a)[:, None] + _squares(b) - 2 * a @ b.T, 0))
        decay = self.signal * np.exp(-distance)
        return (1 + distance + distance**2 / 3) * decay, 5 / 3 * (1 + distance) * decay

    def stage_gaps(self, a: Array | float, b: Array) -> Array:
        return self.fading * abs(np.subtract.outer(a, b))


def fit_kernel(points: Points, targets: Array, owners: NDArray[np.intp]) -> Kernel:
    """Finds the most probable kernel for the targets. `owners` gives the parameter of each feature."""
    dimensions = owners.max() + 1
    length = _LENGTH[0] * math.sqrt(dimensions), _LENGTH[1]
    medians, spreads = np.array([*[length] * dimensions, _SIGNAL, _FADING, _NOISE]).T
    reach = _squares(points.features) - _squares(points.features).mean()
    fixed, unit_noise = _trends(points.stage, reach, points.stage, reach), _unit_noise(points.trial)
    residuals = targets + _FALL[0] * reach

    def kernel_at(deviations: Array) -> Kernel:
        *lengths, signal, fading, noise = medians * np.exp(spreads * deviations)
        return Kernel(np.array(lengths)[owners], signal, fading, noise)

    def loss_and_gradient(deviations: Array) -> tuple[float, Array]:
        """The negative log posterior and its gradient (Rasmussen and Williams, eqs. 5.8 and 5.9)."""
        kernel = kernel_at(deviations)
        covariance, slope = kernel.over_settings(points.features, points.features)
        gaps = kernel.stage_gaps(points.stage, points.stage)
        correlation = np.exp(-gaps)
        whitener = _whitener(covariance * correlation + kernel.noise * unit_noise + fixed)
        inverse = whitener.T @ whitener
        weights = inverse @ residuals
        pull = np.outer(weights, weights) - inverse
        on_signal, on_lengths = pull * correlation * covariance, pull * correlation * slope
        scaled = points.features / kernel.lengths
        by_feature = 2 * (on_lengths.sum(1) @ scaled**2 - (on_lengths @ scaled * scaled).sum(0))
        gradient = np.r_[
            np.bincount(owners, by_feature),
            on_signal.sum(),
            -np.vdot(on_signal, gaps),
            kernel.noise * np.vdot(pull, unit_noise),
        ]
        loss = (residuals @ weights + deviations @ deviations) / 2 - np.log(whitener.diagonal()).sum()
        return loss, deviations - spreads * gradient / 2

    start, options = np.zeros(len(medians)), {"maxiter": _FIT_STEPS, "ftol": 1e-4}
    return kernel_at(
        minimize(loss_and_gradient, start, jac=True, bounds=[(-4, 4)] * len(start), options=options).x
    )


class Posterior:
    """The process, conditioned on the targets.

    Points beyond the number of targets are pending: they lower the variance and leave the mean alone.
    """

    def __init__(self, kernel: Kernel, points: Points, targets: Array) -> None:
        self._kernel, self._points, known = kernel, points, len(targets)
        self._variance = targets.var()
        self._usual_reach = _squares(points.features[:known]).mean()
        self._reach = reach = _squares(points.features) - self._usual_reach
        covariance = self._between(kernel.over_settings(points.features, points.features)[0], points.stage, reach)
        self._whitener = _whitener(covariance + kernel.noise * _unit_noise(points.trial))
        of_known = self._whitener[:known, :known]
        self._weights = of_known.T @ (of_known @ (targets + _FALL[0] * reach[:known]))

    def mean(self, features: Array, stage: float) -> Array:
        return self._mean(*self._relate(features), stage)

    def optimistic(self, features: Array, stage: float, deviations: float, spread_stage: float) -> Array:
        """The mean at `stage`, plus that many standard deviations of the stage `spread_stage`."""
        covariance, reach = self._relate(features)
        explained = _squares(self._between(covariance, spread_stage, reach) @ self._whitener.T)
        variance = self._kernel.signal + 2 + (_FALL[1] * reach) ** 2 - explained
        return self._mean(covariance, reach, stage) + deviations * np.sqrt(np.maximum(variance, 0))

    def explained(self) -> float:
        """The share of the targets' variance that is forecast with each trial left out in turn.

        It is Rasmussen and Williams' eq. 5.12, for all of a trial's points at once.
        """
        known = len(self._weights)
        of_known, trials = self._whitener[:known, :known], self._points.trial[:known]
        errors = np.linalg.solve(of_known.T @ of_known * np.equal.outer(trials, trials), self._weights)
        return float(1 - errors.var() / self._variance) if self._variance else 0.0

    def _relate(self, features: Array) -> tuple[Array, Array]:
        """Returns the covariance with the points, and the squared distance from the origin less the usual one."""
        covariance = self._kernel.over_settings(features, self._points.features)[0]
        return covariance, _squares(features) - self._usual_reach

    def _mean(self, covariance: Array, reach: Array, stage: float) -> Array:
        return self._between(covariance, stage, reach)[:, : len(self._weights)] @ self._weights - _FALL[0] * reach

    def _between(self, over_settings: Array, stage: Array | float, reach: Array) -> Array:
        correlation = np.exp(-self._kernel.stage_gaps(stage, self._points.stage))
        return over_settings * correlation + _trends(stage, reach, self._points.stage, self._reach)


def _trends(stage: Array | float, reach: Array, other_stage: Array, other_reach: Array) -> Array:
    """The covariance of the trends: a common level and one for each stage, each of variance 1, and the fall."""
    return 1 + np.equal.outer(stage, other_stage) + _FALL[1] ** 2 * np.outer(reach, other_reach)


def _unit_noise(trial: NDArray[np.intp]) -> Array:
    return _SEED_SHARE * np.equal.outer(trial, trial) + (1 - _SEED_SHARE) * np.eye(len(trial))


def _whitener(covariance: Array) -> Array:
    """Returns the inverse of the Cholesky factor."""
    return lapack.dtrtri(cholesky(covariance, lower=True, check_finite=False), lower=True)[0]


def _squares(rows: Array) -> Array:
    return np.einsum("ij,ij->i", rows, rows)
