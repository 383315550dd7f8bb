"""How many fresh runs a proof may take, and after which of them it may end."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

_SHARES = ((1.0,), (0.35, 0.65), (0.35, 0.2, 0.45), (0.35, 0.2, 0.1, 0.35))
"""How one to four rounds divide the error rate. The last needs most, to find a small gain."""
_EARLY_STEPS = (0, 1, 3)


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
        cls, finalists: int, seeds: int, defaults_seeds: int, *, known: int = 0, slots: int = 1
    ) -> "ProofSize":
        """Divides at most these fresh runs into rounds. After the first, none leaves `slots` idle needlessly."""
        path = list(_path(finalists, seeds, defaults_seeds, known))
        first, *later = [path[step] for step in _EARLY_STEPS if step < len(path) - 1] + path[-1:]
        by_waves = {math.ceil((each.runs(finalists) - first.runs(finalists)) / slots): each for each in later}
        rounds = [first, *by_waves.values()]
        shared = zip(rounds, _SHARES[len(rounds) - 1], strict=True)
        return cls(finalists, seeds, tuple(each._replace(share=share) for each, share in shared), known)

    @property
    def rounds(self) -> tuple[Round, ...]:
        return self.schedule or (Round(self.seeds, self.seeds),)

    @property
    def runs(self) -> int:
        """The most fresh runs in all."""
        return self.rounds[-1].runs(self.finalists)

    def first_rounds(self, count: int) -> "ProofSize":
        """The proof cut short. The rounds keep their shares, so the scores so far may decide on the cut."""
        return replace(self, seeds=self.rounds[:count][-1].seeds, schedule=self.rounds[:count])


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
