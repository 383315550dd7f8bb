"""Training the finalists and the defaults again on fresh seeds, and what those runs alone show."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mean
from typing import Literal

from aro_cluster.search.gain import Gain, gain_over

CONFIDENCE = 0.95

Outcome = Literal["better", "within noise", "defaults", "unconfirmed"]


@dataclass(frozen=True)
class ProofSize:
    finalists: int
    seeds: int

    @property
    def runs(self) -> int:
        return (self.finalists + 1) * self.seeds


_SIZES = {8: (1, 2), 15: (1, 3), 20: (1, 4), 60: (2, 4), 100: (3, 4), 240: (3, 6)}
"""Finalists and seeds, by least budget. Four seeds find a gain of 3 standard deviations nine times in ten."""
LEAST_BUDGET = min(_SIZES)
SMALLEST_PROOF = ProofSize(*_SIZES[LEAST_BUDGET])


def proof_size(budget: float, room: float) -> ProofSize | None:
    """Returns the largest size that suits the budget and fits the room. Both count final-length trainings."""
    sizes = [ProofSize(*size) for least, size in _SIZES.items() if least <= budget]
    return next((size for size in reversed(sizes) if size.runs <= room), None)


def error_rate(look: int) -> float:
    """The chance of a false claim that a run's first, second or later verdict may take.

    The first has an ordinary interval's. The later ones share as much again, so all sum to 1 - CONFIDENCE.
    """
    return (1 - CONFIDENCE) / (look * (look + 1))


@dataclass
class Arm:
    """A setting's fresh runs, in all proofs so far."""

    trial: int
    """The first of the search's trials under whose number it was tested."""
    first_look: int
    """The number of the proof that first tested it, from 1."""
    scores: dict[int, float] = field(default_factory=dict)
    """The fitness of each run that completed. The latest proof's come first."""
    failed: int = 0
    refuted: bool = False
    """It did no better than the defaults."""
    gain: Gain | None = None
    claimed_at: float | None = None
    """The error rate at which its gain was first shown."""

    @property
    def out(self) -> bool:
        return self.refuted or bool(self.failed)

    @property
    def fitness(self) -> float:
        return mean(self.scores.values())


@dataclass(frozen=True)
class Verdict:
    """What the proofs so far recommend, and on what evidence."""

    outcome: Outcome
    winner: int
    """The search's trial whose settings to use."""
    gain: Gain | None
    """The winner's, or else that of the best finalist that has just been refuted."""
    arms: dict[int, Arm]
    """By trial. The defaults come first."""
    looks: int
    """How many proofs have ended."""


@dataclass
class Proof:
    """One round of fresh runs: several seeds for the defaults, and for each finalist."""

    size: ProofSize
    arms: dict[int, list[int]] = field(default_factory=dict)
    """The fresh runs of each trial under test. The defaults come first."""
    scores: dict[int, float | None] = field(default_factory=dict)
    settings: dict[int, str] = field(default_factory=dict)
    """For each trial under test, a key that is equal where the values are."""
    before: Sequence["Proof"] = field(default=(), repr=False)
    """The run's earlier proofs."""

    @property
    def short_arm(self) -> int | None:
        """The first trial under test that still lacks a run."""
        return next((trial for trial, runs in self.arms.items() if len(runs) < self.size.seeds), None)

    @property
    def to_start(self) -> int:
        return self.size.runs - sum(map(len, self.arms.values()))

    @property
    def done(self) -> bool:
        return len(self.scores) == self.size.runs

    @property
    def ended(self) -> list["Proof"]:
        """This proof and those before it, up to the first that is not done."""
        return list(itertools.takewhile(lambda proof: proof.done, [*self.before, self]))

    def evidence(self) -> dict[str, Arm]:
        """Gathers the runs of all proofs so far by setting, with the defaults first.

        Scores count when their proof is done, and a failure at once.
        """
        arms: dict[str, Arm] = {}
        for look, proof in enumerate([*self.before, self], 1):
            for trial, runs in proof.arms.items():
                arm = arms.setdefault(proof.settings[trial], Arm(trial, look))
                arm.failed += sum(run in proof.scores and proof.scores[run] is None for run in runs)
        for look, proof in enumerate(self.ended, 1):
            for trial, runs in proof.arms.items():
                arm = arms[proof.settings[trial]]
                scores = {run: score for run in runs if (score := proof.scores[run]) is not None}
                arm.scores, arm.refuted = scores | arm.scores, False
            _judge([arm for arm in arms.values() if arm.first_look <= look], look)
        return arms

    def verdict(self) -> Verdict | None:
        """Concludes from all fresh runs up to this proof's. Returns None while there is nothing to recommend."""
        arms, looks = self.evidence().values(), len(self.ended)
        defaults, *finalists = arms
        left = [arm for arm in finalists if arm.scores and not arm.out]
        gains = [arm.gain for arm in finalists if arm.gain]
        gain = max(gains, key=lambda each: (each.is_shown, each.fitness), default=None)
        outcome: Outcome
        if gain and gain.gain > 0:
            outcome, winner = "better" if gain.is_shown else "within noise", gain.finalist
        elif left:
            outcome, winner = "unconfirmed", max(left, key=lambda arm: arm.fitness).trial
        elif defaults.scores:
            outcome, winner = "defaults", defaults.trial
        else:
            return None
        return Verdict(outcome, winner, gain, {arm.trial: arm for arm in arms if arm.first_look <= looks}, looks)


def _judge(arms: Sequence[Arm], look: int) -> None:
    """Gives each finalist that is not out its gain. All that were ever tested share the look's error rate.

    A claim keeps the rate at which it was made: that rate is counted already, so only contrary runs undo it.
    """
    defaults, *finalists = arms
    for arm in finalists:
        arm.gain = None
        if arm.out:
            continue
        rate = arm.claimed_at or error_rate(look) / len(finalists)
        # A noisy finalist of another proof must not widen this one's interval.
        peers = [
            list(each.scores.values())
            for each in finalists
            if each is not arm and each.first_look == arm.first_look and not each.failed
        ]
        arm.gain = gain_over(list(defaults.scores.values()), arm.trial, list(arm.scores.values()), rate, peers)
        if arm.gain:
            arm.refuted = arm.gain.gain <= 0
            arm.claimed_at = rate if arm.gain.is_shown else arm.claimed_at
