"""The state of a staged search. Its stages are decided elsewhere, so a replay only repeats them."""

import dataclasses
from collections.abc import Callable, Iterable

from aro_cluster.search.history import Candidate, Move
from aro_cluster.search.proof import Proof, Verdict
from aro_cluster.search.search import Search
from aro_cluster.search.space import Space
from aro_cluster.search.staged.stages import Finishing, Over, Racing, Setup, Stage, Tuning, Values

OWN_MOVES = ("race", "given", "proof")
"""Those of the trials that are not part of tuning."""


class StagedSearch:
    """Keeps the stage, the running trials and the proofs, and passes the tuning trials on to a `Search`.

    Each candidate's values are whole: they name its network, size and length, and every hyperparameter.
    """

    def __init__(self, space: Space, new_search: Callable[..., Search]) -> None:
        self._new_search = new_search
        self.tuning = new_search(space)
        self.setup: Setup | None = None
        self.stage: Stage = Racing()
        self.running: dict[int, Candidate] = {}
        self.proofs: list[Proof] = []
        self.looks = 0
        """How many proofs have begun, with those that `proofs` has dropped."""
        self.started = self.round_began = self.tuning_began = 0
        """Each counts the trials that had started by then."""
        self.extended = False
        """Whether the limits have risen since the round began."""
        self.defaults: Candidate | None = None
        """The latest trial of the defaults."""
        self._fitness: dict[int, float | None] = {}

    @property
    def finished(self) -> bool:
        return isinstance(self.stage, Over) and not self.extended

    def verdict(self) -> Verdict | None:
        return self.proofs[-1].verdict() if self.proofs else None

    def not_out(self, trials: Iterable[int]) -> list[int]:
        """Keeps them all: a finalist is a training of its own, which no earlier trial repeats."""
        return list(trials)

    def extend(self) -> None:
        """Takes note of larger limits. Final trainings that have begun are finished first."""
        self.extended = True
        if isinstance(self.stage, Racing | Tuning):
            self.begin(Racing())

    def begin(self, stage: Stage) -> None:
        self.stage = stage
        match stage:
            case Racing():
                self.round_began, self.extended = self.started, False
            case Tuning():
                self.tuning_began = self.started
                if setup := stage.setup:
                    space, epochs = Space(setup.parameters), setup.defaults["epochs"]
                    self.setup = setup
                    self.tuning = self._new_search(
                        space, earlier=setup.openings, epochs=epochs, stop_epochs=setup.stop_epochs
                    )
            case Finishing():
                assert self.defaults
                if self.proofs and self.defaults.trial not in self.proofs[0].arms:
                    self.proofs = []  # They compared with other defaults.
                earlier = self.looks - len(self.proofs)
                self.proofs.append(
                    proof := Proof(stage.size, tuple(self.proofs), looks_before=earlier, by_fitness=True)
                )
                self.looks += 1
                proof.enter(self.defaults.trial, self.defaults.setting)
                if (fitness := self._fitness[self.defaults.trial]) is not None:
                    proof.known[self.defaults.trial] = fitness
            case Over():
                self.extended = False

    def candidate(self, move: Move, values: Values, parent: int | None = None) -> Candidate:
        """The next trial, with these values."""
        return Candidate(self.started, None, parent, move, (), values)

    def ask_tuning(self) -> Candidate | None:
        assert self.setup
        self.tuning.started = self.started  # It numbers the trial, and seeds the rabbits' moves.
        if not (asked := self.tuning.ask()):
            return None
        move = "opening" if asked.move == "earlier" else asked.move
        return dataclasses.replace(asked, move=move, values=self.setup.defaults | asked.values)

    def ask_final(self) -> Candidate | None:
        """The proof's next run. A finalist is known by the number of its first."""
        assert isinstance(self.stage, Finishing) and self.defaults
        proof = self.proofs[-1]
        settings = [self.defaults.values, *self.stage.finalists]
        if (parent := proof.short_arm) is not None:
            return self.candidate("proof", settings[list(proof.arms).index(parent)], parent)
        return self.candidate("proof", settings[len(proof.arms)]) if proof.open_places else None

    def start(self, candidate: Candidate) -> None:
        if candidate.move == "proof":
            arm = candidate.trial if candidate.parent is None else candidate.parent
            self.proofs[-1].enter(arm, candidate.setting)
            self.proofs[-1].add_run(arm, candidate.trial)
        elif candidate.move == "given":
            self.defaults = candidate
        elif candidate.move != "race":
            searched = {each.name: candidate.values[each.name] for each in self.tuning.space.parameters}
            self.tuning.start(dataclasses.replace(candidate, values=searched))
        self.running[candidate.trial] = candidate
        self.started += 1

    def tell(self, trial: int, fitness: float | None, cost: int, *, stopped: bool = False) -> None:
        """Records a trial's end. `cost` counts its epochs."""
        self._fitness[trial] = fitness
        if self.running.pop(trial).move == "proof":
            self.proofs[-1].tell(trial, fitness)
        elif trial in self.tuning.running:
            self.tuning.tell(trial, fitness, cost, stopped=stopped)

    def tuned(self) -> list[int]:
        """The complete trials of the latest tuning, the one that is forecast to be best first."""
        complete = [trial for trial in self.tuning.history.rows if self._fitness.get(trial) is not None]
        return self.tuning.ranked(complete) if complete else []

    def trials_since_best(self) -> int:
        """How many tuning trials have ended since the best, or since tuning last began."""
        scores = {trial: self._fitness[trial] for trial in self.tuning.history.rows if trial in self._fitness}
        best = max(scores, key=lambda trial: scores[trial] or 0, default=0)
        return sum(trial > best and trial >= self.tuning_began for trial in scores)
