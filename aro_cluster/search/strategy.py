"""What a strategy is given, and the simplest one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from numpy.random import Generator

from aro_cluster.search.history import History, Proposal
from aro_cluster.search.surrogate import Surrogate


@dataclass(frozen=True)
class Situation:
    """All that a strategy may read."""

    history: History
    surrogate: Surrogate
    population: int
    seed: int
    budget: float
    committed: float
    """Like the budget, in full trainings. A running trial counts in full."""


class Strategy(Protocol):
    def __call__(self, situation: Situation, rng: Generator) -> Iterator[Proposal]:
        """Yields the next trial, and then others in case it has been tried. A strategy keeps no state."""


def random_search(situation: Situation, rng: Generator) -> Iterator[Proposal]:
    while True:
        yield Proposal(rng.random(len(situation.history.space)), "random")
