"""How many fresh runs a proof may take, and after which of them it may end."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

_SIZES = {8: (1, 2), 15: (1, 3), 20: (1, 4), 60: (2, 4), 100: (3, 4), 240: (3, 6)}
"""Finalists and seeds, by least budget. Four seeds find a gain of 3 standard deviations nine times in ten."""
LEAST_BUDGET = min(_SIZES)
_SHARES = ((1.0,), (0.3, 0.7), (0.25, 0.15, 0.6), (0.35, 0.15, 0.05, 0.45))
"""How one to four rounds divide the error rate. The last needs most, to find a small gain."""


class Round(NamedTuple):
    """The fresh runs that a proof has had when it judges them."""

    seeds: int
    """Of each finalist."""
    defaults_seeds: int
    share: float = 1.0
    """Of the proof's error rate."""

    def runs(self, finalists: int) -> int:
        return finalists * self.seeds + self.defaults_seeds


@dataclass(frozen=True)
class ProofSize:
    """Journals hold it, so a later release that divides a proof otherwise reaches the same verdicts."""

    finalists: int
    seeds: int
    """The most fresh runs of each finalist."""
    schedule: tuple[Round, ...] = ()
    """Without one, the finalists and the defaults all have `seeds` runs, in one round."""
    known: int = 0
    """How many earlier runs of the defaults count."""

    @classmethod
    def sequential(
        cls, finalists: int, seeds: int, defaults_seeds: int, *, known: int = 0, slots: int = 1, patience: int = 1
    ) -> "ProofSize":
        """Divides at most these fresh runs into rounds.

        Slots idle while a round ends. That may make the proof longer by the time of `patience` trainings.
        """
        *path, last = _path(finalists, seeds, defaults_seeds, known)
        longest = _waves([last], finalists, slots) + patience
        early: list[Round] = []
        for each in path[:2] + path[3:-1][:1]:  # More rounds, or later ones, save less than they cost in power.
            if _waves([*early, each, last], finalists, slots) <= longest:
                early.append(each)
        shared = zip([*early, last], _SHARES[len(early)], strict=True)
        return cls(finalists, seeds, tuple(each._replace(share=share) for each, share in shared), known)

    @property
    def rounds(self) -> tuple[Round, ...]:
        return self.schedule or (Round(self.seeds, self.seeds),)

    @property
    def runs(self) -> int:
        """The most fresh runs in all."""
        return self.rounds[-1].runs(self.finalists)

    @property
    def is_cut(self) -> bool:
        return not math.isclose(sum(each.share for each in self.rounds), 1)

    def first_rounds(self, count: int) -> "ProofSize":
        """The proof cut short. The rounds keep their shares, so the scores so far may decide on the cut."""
        kept = self.rounds[:count]
        return replace(self, seeds=kept[-1].seeds, schedule=kept)


def sizes_for(budget: float, *, known: int = 0, slots: int = 1, patience: int = 1) -> list[ProofSize]:
    """The sizes that suit a budget of so many final-length trainings, the smallest first."""
    sizes = []
    for least, (finalists, seeds) in _SIZES.items():
        moved = known if finalists == 1 else 0  # The seed that the defaults no longer need goes to the finalist.
        if least <= budget:
            own, defaults = seeds + moved, seeds - moved
            sizes.append(
                ProofSize.sequential(finalists, own, defaults, known=known, slots=slots, patience=patience)
            )
    return sizes


def _waves(rounds: Sequence[Round], finalists: int, slots: int) -> int:
    """How long the rounds take, in trainings."""
    totals = [0, *(each.runs(finalists) for each in rounds)]
    return sum(math.ceil((after - before) / slots) for before, after in itertools.pairwise(totals))


def _path(finalists: int, most: int, defaults_most: int, known: int) -> Iterator[Round]:
    """Adds a seed at a time to the side that has fewer, from the least that can measure the noise."""
    seeds, defaults = (min(3, most), 0) if known else (min(2, most), min(2, defaults_most))
    while (seeds, defaults) != (most, defaults_most):
        if finalists * (seeds - 1) + defaults + known - 1 >= 2:  # One degree of freedom shows next to nothing.
            yield Round(seeds, defaults)
        if seeds < most and (seeds <= defaults + known or defaults == defaults_most):
            seeds += 1
        else:
            defaults += 1
    yield Round(seeds, defaults)
