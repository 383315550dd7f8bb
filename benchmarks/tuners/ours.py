"""The product's own search and stopping rule, and the controls."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from aro_cluster.search.guided import guided_aro
from aro_cluster.search.paper import paper_aro
from aro_cluster.search.planning import plan_of
from aro_cluster.search.search import Search
from aro_cluster.search.stopping import stop_epochs_for
from tuners.problems import EPOCHS, Problem, Values

_GAUSSIAN_STEP = 0.2


def _gaussian_moves(own: np.ndarray, other: np.ndarray, progress: float, rng: np.random.Generator) -> tuple:
    axes = rng.random(own.shape) < rng.random((len(own), 1))
    return own + axes * rng.normal(0, _GAUSSIAN_STEP, own.shape), np.zeros(len(own), bool)


VARIANTS = {
    "aro": {},
    "aro, with the proof's cost": {"proof": True},
    "aro, no early stop": {"stops": False},
    "control: Gaussian moves": {"strategy": partial(guided_aro, mover=_gaussian_moves)},
    "aro-paper": {"strategy": paper_aro, "stops": False},
}


class Ours:
    def __init__(
        self, problem: Problem, budget: int, seed: int, stops: bool = True, proof: bool = False, **options
    ) -> None:
        stop_epochs = stop_epochs_for(EPOCHS) if stops else ()
        self._search = Search(
            problem.space,
            budget=budget,
            seed=seed,
            given=[problem.defaults],
            epochs=EPOCHS,
            stop_epochs=stop_epochs,
            **options,
        )
        self._planned_budget = budget if proof else None
        self._complete: list[int] = []

    def suggest(self) -> Values | None:
        if self._planned_budget and not self._search.closed:
            self._search.plan(*plan_of(self._search, self._planned_budget, EPOCHS))
        if candidate := self._search.ask():
            self._search.start(candidate)
        return candidate and candidate.values

    def goes_on(self, trial: int, curve: Sequence[float]) -> bool:
        search, epoch = self._search, len(curve)
        if epoch == EPOCHS:
            search.tell(trial, curve[-1])
            self._complete.append(trial)
        elif search.awaits(trial, epoch):
            search.observe(trial, epoch, curve[-1])
            if not search.goes_on(trial, epoch):
                search.tell(trial, None, epoch, stopped=True)
        return trial in search.running

    def answer(self) -> int:
        """The trial that `aro export` would give."""
        search = self._search
        return search.proofs[-1].verdict().winner if search.proofs else search.ranked(self._complete)[0]
