"""An asynchronous population: a rabbit moves whenever a worker is free, from the best place it knows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from aro_cluster.search import moves
from aro_cluster.search.space import Space

Move = Literal["given", "random", "detour", "hide"]

_ATTEMPTS_AT_NEW_VALUES = 30


@dataclass(frozen=True)
class Candidate:
    trial: int
    rabbit: int
    parent: int | None
    """The trial at whose position the rabbit stood when it moved."""
    move: Move
    position: tuple[float, ...]
    values: dict[str, Any]


@dataclass
class _Rabbit:
    home: Candidate
    fitness: float = -math.inf
    running: int = 0
    trials: int = 0


class RabbitSearch:
    """Maximises. `ask` changes nothing, so replaying the calls to `start` and `tell` restores a search.

    The budget is `budget` trials of `trial_cost` each. What a trial leaves unspent goes to later ones.
    """

    def __init__(
        self,
        space: Space,
        *,
        budget: int,
        population: int,
        seed: int,
        given: Sequence[Mapping[str, Any]] = (),
        trial_cost: int = 1,
    ) -> None:
        if budget < 1 or population < 2:
            raise ValueError("The budget must be at least 1, and the population at least 2.")
        self.space, self.budget, self.trial_cost = space, budget, trial_cost
        self._population, self._seed = population, seed
        self._given = [(dict(values), space.encode_known(values)) for values in given]
        self._rabbits: list[_Rabbit] = []
        self._tried: set[str] = set()
        self.running: dict[int, Candidate] = {}
        self.started = 0
        self.spent = 0

    @property
    def finished(self) -> bool:
        return not self.running and not self._can_afford_another

    def ask(self) -> Candidate | None:
        """The next trial, or None while the budget has no room for one."""
        if not self._can_afford_another:
            return None
        if self.started < len(self._given):
            return self.ask_given(self.started)
        rng = self._generator()
        for _ in range(_ATTEMPTS_AT_NEW_VALUES):
            candidate = self._move(rng)
            if repr(candidate.values) not in self._tried:
                break
        return candidate

    def ask_given(self, index: int) -> Candidate:
        """The next trial, at one of the given points. Axes that the point leaves out are drawn at random."""
        values, known = self._given[index]
        position = self._generator().random(len(self.space))
        position[list(known)] = list(known.values())
        # The values as given: a trip through the cube would round them.
        exact = {name: values.get(name, drawn) for name, drawn in self.space.decode(position).items()}
        return Candidate(self.started, self._next_rabbit(), None, "given", tuple(position.tolist()), exact)

    def start(self, candidate: Candidate) -> None:
        if candidate.rabbit == len(self._rabbits):
            self._rabbits.append(_Rabbit(candidate))
        rabbit = self._rabbits[candidate.rabbit]
        rabbit.running += 1
        rabbit.trials += 1
        self._tried.add(repr(candidate.values))
        self.running[candidate.trial] = candidate
        self.started += 1

    def tell(self, trial: int, fitness: float | None, cost: int | None = None) -> None:
        """`fitness` is None for a trial without a result. `cost` is what it spent, if not `trial_cost`."""
        candidate = self.running.pop(trial)
        rabbit = self._rabbits[candidate.rabbit]
        rabbit.running -= 1
        # At least 1, or trials that all fail at once would never use up the budget.
        self.spent += self.trial_cost if cost is None else max(cost, 1)
        if fitness is not None and math.isfinite(fitness) and fitness > rabbit.fitness:  # Eq. 39.
            rabbit.home, rabbit.fitness = candidate, fitness

    @property
    def _committed(self) -> int:
        return self.spent + len(self.running) * self.trial_cost

    @property
    def _can_afford_another(self) -> bool:
        return self._committed + self.trial_cost <= self.budget * self.trial_cost

    def _generator(self) -> np.random.Generator:
        return np.random.default_rng([self._seed, self.started])

    def _next_rabbit(self) -> int:
        """A new one until all are placed. Then an idle one, and of those the one that has moved least."""
        if len(self._rabbits) < self._population:
            return len(self._rabbits)
        loads = [(rabbit.running, rabbit.trials) for rabbit in self._rabbits]
        return loads.index(min(loads))

    def _move(self, rng: np.random.Generator) -> Candidate:
        index = self._next_rabbit()
        move: Move
        if index == len(self._rabbits):
            parent, move, position = None, "random", rng.random(len(self.space))
        else:
            home = self._rabbits[index].home
            parent, own = home.trial, np.array(home.position)
            moves_made = max(self._committed / self.trial_cost - self._population, 0)
            progress = moves_made / max(self.budget - self._population, 1)
            if moves.energy(progress, rng) > 1:
                other = self._rabbits[(index + int(rng.integers(1, self._population))) % self._population]
                move, position = "detour", moves.detour(own, np.array(other.home.position), progress, rng)
            else:
                move, position = "hide", moves.hide(own, progress, rng)
            position = moves.redraw_outside(position, rng)
        return Candidate(self.started, index, parent, move, tuple(position.tolist()), self.space.decode(position))
