"""What a staged search expects of a regime: its score and its cost, from the recorded prior and its own trials."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

import msgspec
import numpy as np

from aro_cluster.search.space import Array
from aro_cluster.search.staged.levers import Levers, Regime, Shortfall

FLOOR = 0.02
"""It is added to a fitness before the logarithm, since scores near zero say little."""

_SHARED, _OWN = Shortfall(1.0, 0.5, 0.5), Shortfall(0.1, 0.2, 0.35)
"""How far a dataset may be from the prior, for all networks and for each. The last two are shares of the prior."""
_ROUGHNESS, _NOISE, _MISFIT = 0.04, 0.02, 0.1
"""What the formula misses nearby, the noise of a seed, and more noise for each unit that a trial falls short."""
_PACE, _PACE_OF_NETWORK, _PACE_ROUGHNESS, _PACE_NOISE = 10.0, 0.2, 0.1, 0.08
_PACE_BY_SIZE = {True: 0.3, False: 0.5}
"""The work was measured on CPUs. A GPU may take as long for a small image as for a large one."""
_AMPLE = 0.6
"""The size's unit over the size at which objects count as large. Only one recorded training lies beyond it."""
_REACH = np.array([0.7, 1.2])
"""Regimes are near each other within this much of the logarithms of size and length."""


class Belief:
    """A Gaussian process over regimes, conditioned on values at the first of `seen`. The others are pending."""

    def __init__(
        self,
        prior: Callable[[Array], Array],
        spreads: Callable[[Array], Array],
        noise: Callable[[Array], Array],
        roughness: float,
        seen: Sequence[Regime],
        values: Sequence[float],
    ) -> None:
        self._prior, self._spreads, self.noise, self._roughness = prior, spreads, noise, roughness
        self._seen, known = table_of(seen), len(values)
        covariance = self._between(self._seen, self._seen) + np.diag(noise(self._seen) ** 2)
        self._inverse = np.linalg.inv(covariance)
        self._weights = np.linalg.solve(covariance[:known, :known], values - prior(self._seen[:known]))

    def mean(self, regimes: Array) -> Array:
        return self._prior(regimes) + self._between(regimes, self._seen[: len(self._weights)]) @ self._weights

    def has_seen(self, regimes: Array) -> Array:
        return np.asarray((regimes[:, None] == self._seen).all(2).any(1))

    def covariance(self, a: Array, b: Array) -> Array:
        return self._between(a, b) - self._between(a, self._seen) @ self._inverse @ self._between(self._seen, b)

    def _between(self, a: Array, b: Array) -> Array:
        gaps = (np.log(a[:, None, 1:]) - np.log(b[None, :, 1:])) / _REACH
        near = np.equal.outer(a[:, 0], b[:, 0]) * np.exp(-(gaps**2).sum(2) / 2)
        return self._spreads(a) @ self._spreads(b).T + self._roughness**2 * near


def table_of(regimes: Sequence[Regime]) -> Array:
    """The regimes as rows of an array."""
    return np.array(regimes, np.intp).reshape(-1, 3)


def loss_terms(ratios: Array, powers: Sequence[float]) -> Array:
    """How often a shortfall's size and length count, for rows of their units over their values.

    A short training loses more where the objects are small. Once they are large, pixels make up for no epochs.
    """
    size, length = ratios.T
    return np.column_stack([size ** powers[0], length ** powers[1] * size.clip(min=_AMPLE) ** powers[2]])


def score_belief(
    levers: Levers, fitness: Sequence[tuple[Regime, float]], pending: Sequence[Regime] = ()
) -> Belief:
    """The logarithm of the fitness, which rises towards each network's level with size and length."""
    expected = np.array([msgspec.structs.astuple(each.shortfall) for each in levers.networks])
    shared, own = (np.array(msgspec.structs.astuple(each)) for each in (_SHARED, _OWN))

    def losses(regimes: Array) -> Array:
        ratios = np.array([levers.unit_size, levers.unit_length]) / regimes[:, 1:]
        return expected[regimes[:, 0], 1:] * loss_terms(ratios, levers.powers)

    def prior(regimes: Array) -> Array:
        return -expected[regimes[:, 0], 0] - losses(regimes).sum(1)

    def spreads(regimes: Array) -> Array:
        terms = np.column_stack([np.ones(len(regimes)), losses(regimes)])
        return np.hstack([terms * shared, _by_network(levers, regimes, terms * own)])

    def noise(regimes: Array) -> Array:
        return _NOISE + _MISFIT * losses(regimes).sum(1)

    values = [math.log(max(each, 0) + FLOOR) for _, each in fitness]
    return Belief(prior, spreads, noise, _ROUGHNESS, [*(regime for regime, _ in fitness), *pending], values)


class Timing(NamedTuple):
    """A training's seconds for each unit of its work, and those that it took besides."""

    regime: Regime
    pace: float
    overhead: float


def seconds_for(levers: Levers, timings: Sequence[Timing], regimes: Array, work: Array, on_cpu: bool) -> Array:
    """Forecasts how long trainings take on the hardware that gave the timings, of which there must be one."""

    def spreads(regimes: Array) -> Array:
        ones = np.ones((len(regimes), 1))
        by_size = _PACE_BY_SIZE[on_cpu] * np.log(regimes[:, 1:2] / timings[0].regime.imgsz)
        return np.hstack([_PACE * ones, by_size, _by_network(levers, regimes, _PACE_OF_NETWORK * ones)])

    pace = Belief(
        lambda regimes: np.zeros(len(regimes)),
        spreads,
        lambda regimes: np.full(len(regimes), _PACE_NOISE),
        _PACE_ROUGHNESS,
        [each.regime for each in timings],
        [math.log(each.pace) for each in timings],
    )
    return np.exp(pace.mean(regimes)) * work + median_low(each.overhead for each in timings)


def work_of(levers: Levers, regimes: Array, fresh: Mapping[int, float] | None = None) -> Array:
    """The compute of each regime, in epochs of the defaults.

    `fresh` gives for each length the share of the epochs in which a frozen backbone runs. By default, all.
    """
    rates = np.array([msgspec.structs.astuple(each.work) for each in levers.networks])

    def of_epoch(regimes: Array, shares: Array | float = 1.0) -> Array:
        fixed, trained, frozen = rates[regimes[:, 0]].T
        return fixed + (trained + shares * frozen) * regimes[:, 1] ** 2 / 1e6

    shares = np.array([fresh[each] for each in regimes[:, 2]]) if fresh else 1.0
    return regimes[:, 2] * of_epoch(regimes, shares) / of_epoch(table_of([levers.defaults]))


def _by_network(levers: Levers, regimes: Array, terms: Array) -> Array:
    """Gives each network its own columns for the terms."""
    own = np.equal.outer(regimes[:, 0], range(len(levers.networks)))
    return (own[:, :, None] * terms[:, None]).reshape(len(regimes), len(levers.networks) * terms.shape[1])
