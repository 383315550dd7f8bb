"""What a search has tried and seen. Strategies and the model read nothing else."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aro_cluster.search.space import Array, Space

Move = Literal["given", "earlier", "race", "opening", "random", "detour", "hide", "tpe", "proof"]
NO_RESULT = -math.inf


@dataclass(frozen=True)
class Candidate:
    """A trial's values, and where they came from."""

    trial: int
    rabbit: int | None
    parent: int | None
    """The trial at whose position the rabbit stood when it moved, or the one that a proof trains again."""
    move: Move
    position: tuple[float, ...]
    values: dict[str, Any]
    finalists: int | None = None
    """How many the proof has that begins with this trial. Older journals leave it out."""

    @property
    def setting(self) -> str:
        """A key that is equal for trials whose values differ only by rounding."""
        return repr([f"{each:.12g}" if isinstance(each, float) else repr(each) for each in self.values.values()])


class Proposal(NamedTuple):
    """A position that a strategy suggests for the next trial."""

    position: Array
    move: Move
    rabbit: int | None = None
    parent: int | None = None


class Observation(NamedTuple):
    row: int
    stage: int
    score: float


class History:
    """The trials and their scores.

    Each trial has a row, in the order of starting. Its stages are the stop epochs, and then the last epoch.
    """

    def __init__(self, space: Space, stages: tuple[int, ...], origin: Array | None) -> None:
        self.space, self.stages = space, stages
        self.origin = origin
        """The best setting known before the search, if there is one."""
        self.candidates: list[Candidate] = []
        self.observations: list[Observation] = []
        self.running: set[int] = set()
        self.rows: dict[int, int] = {}
        self._positions: list[Array] = []

    def add(self, candidate: Candidate) -> None:
        self.rows[candidate.trial] = len(self.candidates)
        self.running.add(len(self.candidates))
        self.candidates.append(candidate)
        self._positions.append(np.array(candidate.position))

    def positions(self) -> Array:
        return np.array(self._positions)

    def rabbits(self) -> NDArray[np.intp]:
        return np.array([each.rabbit for each in self.candidates])

    def scores(self, observations: int | None = None) -> Array:
        """Returns the first `observations` as a table of trials by stages, with NaN where there is no score."""
        table = np.full((len(self.candidates), len(self.stages)), np.nan)
        if seen := self.observations[:observations]:
            rows, stages, scores = zip(*seen, strict=True)
            table[rows, stages] = scores
        return table
