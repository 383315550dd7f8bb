"""Training the finalists and the defaults again on fresh seeds, and what those runs alone show."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mean
from typing import Literal

from aro_cluster.search.gain import Gain, gain_over
from aro_cluster.search.proof_size import ProofSize, Round

CONFIDENCE = 0.95

Outcome = Literal["better", "within noise", "defaults", "unconfirmed"]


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
    known: set[int] = field(default_factory=set)
    """Those of the scores that are from before any proof."""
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
    """Fresh runs of the defaults and of the finalists, in rounds, until they show a gain or the lack of one.

    Its owner enters the defaults and then each finalist, starts the runs that `short_arm` wants, and tells their
    scores. Its state follows from those calls alone.
    """

    size: ProofSize
    before: Sequence["Proof"] = field(default=(), repr=False)
    """The run's earlier proofs."""
    known: dict[int, float] = field(default_factory=dict)
    """The fitness of earlier runs of the defaults, by trial. None may have been picked for its score."""
    arms: dict[int, list[int]] = field(default_factory=dict)
    """The fresh runs of each trial under test. The defaults come first."""
    scores: dict[int, float | None] = field(default_factory=dict)
    settings: dict[int, str] = field(default_factory=dict)
    """For each trial under test, a key that is equal where the values are."""
    looks_before: int = 0
    """Verdicts against other defaults, which have taken their part of the error rate."""
    by_fitness: bool = False
    """Whether the best finalist wins, even over a lesser one whose gain is shown."""
    done: bool = False
    _rounds_over: int = 0
    _dropped: set[int] = field(default_factory=set)
    """The finalists that failed in an earlier round."""

    def enter(self, trial: int, setting: str) -> None:
        """Puts a trial under test, unless it is already. The first is the defaults'."""
        self.arms.setdefault(trial, [])
        self.settings.setdefault(trial, setting)

    def add_run(self, trial: int, run: int) -> None:
        self.arms[trial].append(run)

    def tell(self, run: int, score: float | None) -> None:
        """Records a run's fitness, or None for a failure. A round's last run ends the proof or opens the next."""
        self.scores[run] = score
        if self.to_start or len(self.scores) < self._started:
            return
        if self._rounds_over == len(self.size.rounds) - 1 or self._is_settled():
            self.done = True
        else:
            self._dropped = {trial for trial in list(self.arms)[1:] if self._failures(trial)}
            self._rounds_over += 1
            self.tell(run, score)  # The next round may need no run.

    @property
    def round(self) -> Round:
        """The round that is under way, or with which the proof ended."""
        return self.size.rounds[self._rounds_over]

    @property
    def short_arm(self) -> int | None:
        """The first trial under test that wants a run now."""
        return next((trial for trial, lacking in self._lacking(self.round).items() if lacking), None)

    @property
    def open_places(self) -> int:
        """The finalists that are yet to be entered."""
        return self.size.finalists - len(list(self.arms)[1:])

    @property
    def to_start(self) -> int:
        """The runs that can start now, with those of the open places."""
        return self._to_reach(self.round)

    @property
    def most_to_start(self) -> int:
        return 0 if self.done else self._to_reach(self.size.rounds[-1])

    @property
    def runs(self) -> int:
        """The fresh runs that it took, or until it is done the most that it may take."""
        return self._started + self.most_to_start

    @property
    def ended(self) -> list["Proof"]:
        """This proof and those before it, up to the first that is not done."""
        return list(itertools.takewhile(lambda proof: proof.done, [*self.before, self]))

    def evidence(self) -> dict[str, Arm]:
        """Gathers the runs of all proofs so far by setting, with the defaults first.

        Scores count when their proof is done, and a failure at once.
        """
        return self._evidence(self.ended)

    def verdict(self) -> Verdict | None:
        """Concludes from all fresh runs up to this proof's. Returns None while there is nothing to recommend."""
        arms, looks = self.evidence().values(), len(self.ended)
        defaults, *finalists = arms
        left = [arm for arm in finalists if arm.scores and not arm.out]
        gains = [arm.gain for arm in finalists if arm.gain]
        gain = max(gains, key=lambda each: (each.is_shown or self.by_fitness, each.fitness), default=None)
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

    @property
    def _started(self) -> int:
        return sum(map(len, self.arms.values()))

    def _failures(self, trial: int) -> int:
        return sum(run in self.scores and self.scores[run] is None for run in self.arms[trial])

    def _lacking(self, goal: Round) -> dict[int, int]:
        return {
            trial: max((goal.seeds if place else goal.defaults_seeds) - len(runs), 0)
            for place, (trial, runs) in enumerate(self.arms.items())
            if trial not in self._dropped
        }

    def _to_reach(self, goal: Round) -> int:
        unentered = self.open_places * goal.seeds + (0 if self.arms else goal.defaults_seeds)
        return sum(self._lacking(goal).values()) + unentered

    def _evidence(self, counted: Sequence["Proof"]) -> dict[str, Arm]:
        arms: dict[str, Arm] = {}
        for look, proof in enumerate([*self.before, self], 1):
            for trial, setting in proof.settings.items():
                arms.setdefault(setting, Arm(trial, look)).failed += proof._failures(trial)
        for look, proof in enumerate(counted, 1):
            defaults = next(iter(arms.values()))
            defaults.scores |= proof.known
            defaults.known |= proof.known.keys()
            for trial, runs in proof.arms.items():
                arm = arms[proof.settings[trial]]
                scores = {run: score for run in runs if (score := proof.scores[run]) is not None}
                arm.scores, arm.refuted = scores | arm.scores, False
            _judge(
                [arm for arm in arms.values() if arm.first_look <= look],
                error_rate(self.looks_before + look) * proof.round.share,
            )
        return arms

    def _is_settled(self) -> bool:
        """Whether the runs so far show the leading finalist's gain, or leave no finalist."""
        arms = self._evidence([*self.before, self])
        defaults, *finalists = (arms[setting] for setting in self.settings.values())
        if not (left := [arm for arm in finalists if not arm.out]):
            # The defaults win only with a fresh run: that is what is exported and scored on the test split.
            return bool(defaults.scores.keys() - defaults.known)
        gain = max(left, key=lambda arm: arm.fitness).gain
        # Equal scores of a finalist do not show that the defaults' are equal too.
        return bool(gain and gain.is_shown and (gain.low is not None or len(defaults.scores) > 1))


def _judge(arms: Sequence[Arm], shared_rate: float) -> None:
    """Gives each finalist that is not out its gain. All that were ever tested share the error rate.

    A claim keeps the rate at which it was made: that rate is counted already, so only contrary runs undo it.
    """
    defaults, *finalists = arms
    for arm in finalists:
        arm.gain = None
        if arm.out:
            continue
        rate = arm.claimed_at or shared_rate / len(finalists)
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
