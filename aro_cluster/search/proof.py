"""Training the finalists and the defaults again on fresh seeds, and what those runs alone show."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from scipy.special import stdtrit

CONFIDENCE = 0.95


@dataclass(frozen=True)
class ProofSize:
    finalists: int
    seeds: int

    @property
    def runs(self) -> int:
        return (self.finalists + 1) * self.seeds


_SIZES = {8: (1, 2), 15: (1, 3), 20: (1, 4), 60: (2, 4), 100: (3, 4), 240: (3, 6)}
"""By the least budget. Four seeds find a gain of three standard deviations nine times in ten."""
LEAST_BUDGET = min(_SIZES)
SMALLEST_PROOF = ProofSize(*_SIZES[LEAST_BUDGET])


def proof_size(budget: float, room: float) -> ProofSize | None:
    """The size that suits the whole budget and fits the room. Both count trainings of the final length."""
    sizes = [ProofSize(*size) for least, size in _SIZES.items() if least <= budget]
    return next((size for size in reversed(sizes) if size.runs <= room), None)


@dataclass(frozen=True)
class Gain:
    finalist: int
    fitness: float
    defaults_fitness: float
    gain: float
    low: float
    high: float


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["better", "within noise", "defaults"]
    winner: int
    """The search's trial whose settings to use."""
    gain: Gain | None
    """None if every finalist diverged."""


def gain_over(defaults: Sequence[float], finalists: Mapping[int, Sequence[float]]) -> Gain | None:
    """The best finalist's, or None if the runs are too few to measure the noise.

    It is Student's interval with a pooled variance. Bonferroni's correction makes it hold for all finalists at
    once, and so for whichever came first.
    """
    groups = [defaults, *finalists.values()]
    freedom = sum(len(group) - 1 for group in groups)
    if not (defaults and finalists and freedom):
        return None
    variance = sum((score - fmean(group)) ** 2 for group in groups for score in group) / freedom
    best = max(finalists, key=lambda trial: fmean(finalists[trial]))
    fitness, error = fmean(finalists[best]), math.sqrt(variance * (1 / len(finalists[best]) + 1 / len(defaults)))
    margin = error * float(stdtrit(freedom, 1 - (1 - CONFIDENCE) / (2 * len(finalists))))
    gain = fitness - fmean(defaults)
    return Gain(best, fitness, fmean(defaults), gain, gain - margin, gain + margin)


@dataclass
class Proof:
    size: ProofSize
    arms: dict[int, list[int]] = field(default_factory=dict)
    """The fresh runs of each trial under test. The defaults come first."""
    scores: dict[int, float | None] = field(default_factory=dict)
    diverged: set[int] = field(default_factory=set)

    @property
    def short_arm(self) -> int | None:
        return next((trial for trial, runs in self.arms.items() if len(runs) < self.size.seeds), None)

    @property
    def to_start(self) -> int:
        return self.size.runs - sum(map(len, self.arms.values()))

    @property
    def done(self) -> bool:
        return len(self.scores) == self.size.runs

    def complete_runs(self, trial: int) -> list[int]:
        return [run for run in self.arms[trial] if self.scores.get(run) is not None]

    def verdict(self) -> Verdict | None:
        """A finalist that diverged on any seed is out. None if too many runs failed to say anything."""
        defaults, *finalists = self.arms
        scores = {
            trial: [score for run in runs if (score := self.scores[run]) is not None]
            for trial, runs in self.arms.items()
        }
        stable = [trial for trial in finalists if self.diverged.isdisjoint(self.arms[trial])]
        if scores[defaults] and not stable:
            return Verdict("defaults", defaults, None)
        gain = gain_over(scores[defaults], {trial: scores[trial] for trial in stable if scores[trial]})
        if gain is None:
            return None
        if gain.gain <= 0:
            return Verdict("defaults", defaults, gain)
        return Verdict("better" if gain.low > 0 else "within noise", gain.finalist, gain)
