"""How a staged search spends what is left: on a racing trial, on tuning, or on the final trainings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from aro_cluster.search.space import Array
from aro_cluster.search.staged.beliefs import Belief, table_of
from aro_cluster.search.staged.levers import Levers, Regime

RACE_SHARE = 0.25
"""The most of a round that its race takes."""
TUNING_GAIN = 0.03
"""What tuning is expected to add to the logarithm of the fitness. It is also the price of compute to spare."""
STRETCH = 1.5
"""A training that must end at a given time may grow by this factor, if it proves quicker than forecast."""

_LENGTH_STEP = 1.2
_MOST_SEEDS = 4
_SEEDS_BY_GAP = {0.3: 2, 0.1: 3}
"""The final seeds that show a forecast gain, by its logarithm, without training the defaults again."""
_SEEDS_LOSS = 0.01
"""What more final seeds may cost the result, by making each smaller."""
_FULL_DEFAULTS, _CUT_DEFAULTS = 0.21, 0.04
"""The most that one training of the defaults takes in full, and what it gets if it must be cut."""
_MOST_FOR_NOISE, _MOST_FOR_TIMING = 0.15, 0.08
_FINAL_SHARE = 0.5
"""The most that the final trainings take, where there is tuning."""
_TUNING_TRIALS = (40, 24, 12)
_FEWEST_TRIALS = (6, 2)
"""These are worth running only if the final trainings have no use for the compute."""
_LEAST_CARRIED = math.log(0.4)
"""Settings have been seen to carry over from trials with this share of the final score."""
_OUTCOMES = ndtri((np.arange(64) + 0.5) / 64)


def all_regimes(levers: Levers, stretch: float = 1.0) -> Array:
    """Each network at each of its sizes, for lengths about a fifth apart that leave room to `stretch`."""
    least, most = levers.epochs
    most = max(least, int(most / stretch))
    steps = np.round(_LENGTH_STEP ** np.arange(math.log(most, _LENGTH_STEP))).astype(int).tolist()
    lengths = sorted({*steps, least, most, levers.defaults.epochs})
    return table_of(
        [
            Regime(index, size, epochs)
            for index, network in enumerate(levers.networks)
            for size in network.gflops
            for epochs in lengths
        ]
    )


class Final(NamedTuple):
    """The final trainings."""

    regime: Regime
    seeds: int
    defaults_seeds: int
    """The most further trainings of the defaults."""


class Small(NamedTuple):
    """The regime of the tuning trials."""

    regime: Regime
    final: Final
    """What it leaves room for."""


@dataclass(frozen=True)
class Outlook:
    """The regimes that may be trained, with what each is forecast to score and to take.

    `wall` is a share of the time that is left, and `load` of the compute that is left.
    """

    levers: Levers
    regimes: Array
    belief: Belief
    wall: Array
    load: Array
    slots: int
    compared: Regime | None
    """The regime in which the defaults were trained."""
    usable: Array
    """False where a training is expected to fail."""
    tuning_gain: float
    """What the tuning so far seems to add to the logarithm of the fitness."""
    is_later_proof: bool
    """It then has a lower error rate, which the fewest seeds would not meet."""

    def at(self, regime: Regime) -> int:
        """The row of a regime, or of the one with the nearest length."""
        alike = (self.regimes[:, :2] == regime[:2]).all(1)
        return int(np.where(alike, abs(self.regimes[:, 2] - regime.epochs), np.inf).argmin())

    @property
    def least_needed(self) -> float:
        """The share of the time that the quickest result takes."""
        return float(self.wall[self._results].min())

    def may_train(self, regime: Regime) -> bool:
        return bool(self.usable[self.at(regime)])

    def share(self, runs: int = 1) -> Array:
        """How much of what is left so many trainings of each regime take."""
        return np.maximum(math.ceil(runs / self.slots) * self.wall, runs * self.load)

    def defaults(self) -> Regime:
        """The defaults to compare with: in full, or cut to a small share where that would cost the result."""
        full = self.levers.defaults
        cost = np.maximum(self.load, self.wall / 1.5)
        if cost[self.at(full)] <= _FULL_DEFAULTS:
            return full
        within = (self.regimes[:, 0] == full.network) & (self.regimes <= full).all(1)
        return self._regime(self._best(within, cost, _CUT_DEFAULTS))

    def final(self, share: float = 1.0, network: int | None = None) -> Final:
        """The regime that is forecast to score best in this share, with the seeds that cost it next to nothing."""
        assert self.compared
        allowed = self._results & (True if network is None else self.regimes[:, 0] == network)
        # A lone seed needs a second of the defaults to measure the noise, which must not ruin a short search.
        again = int(self.compared == self.levers.defaults or self.load[self.at(self.compared)] <= _MOST_FOR_NOISE)
        lone = Final(self._regime(self._best(allowed, self.final_share(1, again), share)), 1, again)
        affordable = max(int(_FULL_DEFAULTS * share / self.load[self.at(self.compared)]), 1)
        for most in range(_MOST_SEEDS, 1, -1):
            _, seeds, defaults_seeds = self.trimmed(Final(lone.regime, most, min(most - 1, affordable)))
            row = self._best(allowed, cost := self.final_share(seeds, defaults_seeds), share)
            if cost[row] <= share and self._scores[row] >= self.score(lone.regime) - _SEEDS_LOSS:
                return Final(self._regime(row), seeds, defaults_seeds)
        return lone

    def trimmed(self, final: Final) -> Final:
        """The final trainings without those that the forecast gain leaves needless, unless slots would idle."""
        assert self.compared
        gap = self.score(final.regime) + self.tuning_gain - self.score(self.compared)
        needed = next((seeds for least, seeds in _SEEDS_BY_GAP.items() if gap >= least), None)
        if not needed or final.seeds == 1 or self.is_later_proof:
            return final
        return Final(final.regime, min(final.seeds, max(needed, self.slots)), 0)

    def final_share(self, seeds: int, defaults_seeds: int) -> Array:
        """What the final trainings take in each regime. The defaults go first, unless all can run at once."""
        assert self.compared
        row = self.at(self.compared)
        waves, of_defaults = math.ceil(seeds / self.slots), math.ceil(defaults_seeds / self.slots) * self.wall[row]
        together = seeds + defaults_seeds <= self.slots
        wall = np.maximum(self.wall, of_defaults) if together else waves * self.wall + of_defaults
        return np.maximum(wall, seeds * self.load + defaults_seeds * self.load[row])

    def share_of(self, final: Final) -> float:
        return float(self.final_share(final.seeds, final.defaults_seeds)[self.at(final.regime)])

    def score(self, regime: Regime) -> float:
        return float(self._scores[self.at(regime)])

    def trials_before(self, final: Final, regime: Regime) -> int:
        """How many trials in this regime leave room for the final trainings."""
        row, room = self.at(regime), 1 - self.share_of(final)
        waves = room // self.wall[row] if self.wall[row] else math.inf
        return max(int(min(waves * self.slots, room // self.load[row])), 0)

    def race(self, most: float) -> Regime | None:
        """The trial that is worth most above its price, if any is, of those that take at most this share.

        Its worth is the knowledge gradient (Frazier and others, 2009): how much better the final choice is
        expected to be for knowing its score. Its price is what the result loses with the compute that it takes.
        """
        cost, most = np.maximum(self.load, self.wall / 2), min(most, (1 - self.least_needed) / 2)
        # A repeat would only share the first's distance from the formula.
        telling = self.usable & ~self.belief.has_seen(self.regimes)
        telling &= self.regimes[:, 2] >= self.levers.shortest_trial
        trials, finals = np.flatnonzero(telling & (cost <= most)), self._contenders()
        if not len(trials) or len(finals) < 2:
            return None
        tried, chosen = self.regimes[trials], self.regimes[finals]
        variance = self.belief.covariance(tried, tried).diagonal() + self.belief.noise(tried) ** 2
        shifts = self.belief.covariance(tried, chosen) / np.sqrt(variance)[:, None]
        scores = self._scores[finals]
        worth = (scores + shifts[:, None] * _OUTCOMES[:, None]).max(2).mean(1) - scores.max()
        slope = max((self._score_within(1.0) - self._score_within(0.5)) / math.log(2), TUNING_GAIN)
        gains = worth + slope * np.log1p(-cost[trials])
        return self._regime(trials[gains.argmax()]) if gains.max() > 0 else None

    def timing(self, tried: Sequence[Regime]) -> Regime | None:
        """A short trial at half the final size or more, if the final training's time rests on smaller ones.

        How the time grows with the size differs severalfold between machines.
        """
        final = self.final()
        network, size, _ = final.regime
        near = (self.regimes[:, 0] == network) & (2 * self.regimes[:, 1] >= size)
        if self.share_of(final) < _FINAL_SHARE or any(near[self.at(each)] for each in tried):
            return None
        row = self._best(near & (self.regimes[:, 2] >= min(2, self.levers.epochs[1])), self.wall, 0)
        return self._regime(row) if 0 < self.wall[row] <= _MOST_FOR_TIMING else None

    def tuning(self) -> Small | None:
        """The regime to tune in, unless the final trainings would make more of that compute."""
        final, whole = self.final(_FINAL_SHARE), self.final()
        if (loss := self.score(whole.regime) - self.score(final.regime)) > TUNING_GAIN:
            if whole.regime.epochs < self.levers.epochs[1]:
                return None
            final, loss = whole, 0  # It can be no longer, so what it leaves is to spare.
        score, room = self.score(final.regime), 1 - self.share_of(final)
        smaller = (self.regimes[:, 0] == final.regime.network) & (self.regimes <= final.regime).all(1)
        for trials in _TUNING_TRIALS + _FEWEST_TRIALS * (loss <= 0):
            row = self._best(smaller, cost := self.share(trials), room)
            if cost[row] <= room and self._scores[row] >= score + _LEAST_CARRIED:
                return Small(self._regime(row), final)
        return None

    @cached_property
    def _scores(self) -> Array:
        return self.belief.mean(self.regimes)

    @cached_property
    def _results(self) -> Array:
        return np.array([self.levers.may_be_result(Regime(*each)) for each in self.regimes.tolist()])

    def _regime(self, row: int) -> Regime:
        return Regime(*self.regimes[row].tolist())

    def _best(self, allowed: Array, cost: Array, most: float) -> int:
        """The row that scores best of those allowed that cost at most so much, or else the cheapest."""
        if (allowed & self.usable).any():
            allowed = allowed & self.usable
        if (fits := allowed & (cost <= most)).any():
            return int(np.where(fits, self._scores, -np.inf).argmax())
        return int(np.where(allowed, cost, np.inf).argmin())

    def _score_within(self, share: float) -> float:
        return float(self._scores[self._best(self._results, self.share(), share)])

    def _contenders(self) -> Array:
        """For each network and size, the rows of the longest result that fits, and of one half as long."""
        fitting = np.flatnonzero(self._results & self.usable & (self.share() <= 1 - RACE_SHARE / 2))
        longest = {(network, size): epochs for network, size, epochs in self.regimes[fitting].tolist()}
        shorter = {key: max(epochs // 2, self.levers.epochs[0]) for key, epochs in longest.items()}
        return np.unique([self.at(Regime(*key, each[key])) for each in (longest, shorter) for key in each])
