"""A search from its first trial to its proof, within a budget of epochs."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from aro_cluster.search import DEFAULT_POPULATION, StrategyName
from aro_cluster.search.guided import guided_aro
from aro_cluster.search.history import NO_RESULT, Candidate, History, Move, Observation
from aro_cluster.search.paper import paper_aro
from aro_cluster.search.proof import Proof, Verdict
from aro_cluster.search.proof_size import ProofSize
from aro_cluster.search.space import Array, Space
from aro_cluster.search.stopping import could_win, ranks_trials
from aro_cluster.search.strategy import Situation, Strategy, random_search
from aro_cluster.search.surrogate import Surrogate
from aro_cluster.search.tpe import tpe_search

STRATEGIES: dict[StrategyName, Strategy] = {
    "aro": guided_aro,
    "aro-paper": paper_aro,
    "random": random_search,
    "tpe": tpe_search,
}

_ATTEMPTS_AT_NEW_VALUES = 30
_thread_pools = cache(ThreadpoolController)

Values = Mapping[str, Any]


class Search:
    """Chooses trials so as to maximise their fitness, and then confirms the best on fresh seeds.

    Asking changes nothing, so replaying `plan`, `start`, `observe` and `tell` restores a search.
    The budget is `budget` trials of `epochs` each. What a trial leaves unspent goes to later ones.
    `given` are tried first, and then `earlier`, which are another search's best.
    """

    def __init__(
        self,
        space: Space,
        *,
        budget: int,
        seed: int,
        strategy: Strategy = guided_aro,
        population: int = DEFAULT_POPULATION,
        given: Sequence[Values] = (),
        earlier: Sequence[Values] = (),
        epochs: int = 1,
        stop_epochs: Sequence[int] = (),
    ) -> None:
        if budget < 1 or population < 2:
            raise ValueError("The budget must be at least 1, and the population at least 2.")
        self.space, self.epochs, self.stop_epochs = space, epochs, tuple(stop_epochs)
        self._strategy, self._population, self._seed = strategy, population, seed
        self._given = len(given)
        self._points = [(dict(each), space.encode_known(each)) for each in (*given, *earlier)]
        origin = None
        if self._points:
            known = self._points[len(given) if earlier else 0][1]
            origin = np.array([known.get(axis, 0.5) for axis in range(len(space))])
        self.history = History(space, (*stop_epochs, epochs), origin)
        self._surrogate = Surrogate(self.history)
        self._tried: set[str] = set()
        self._observed: set[tuple[int, int]] = set()
        self._defaults: Candidate | None = None
        self._complete: list[int] = []
        """The trials that have a fitness, other than the given points."""
        self._proof_of: dict[int, Proof] = {}
        self.running: dict[int, Candidate] = {}
        self.proofs: list[Proof] = []
        """The proofs that have begun."""
        self.next_proof: ProofSize | None = None
        self.closed = False
        """Whether the plan's proof has begun, after which a trial could not be confirmed."""
        self.started = 0
        self.limit = budget * epochs
        self.spent = 0
        """The epochs of the trials that have ended. Neither this nor `limit` counts the proofs."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also opens what the `AROSearch` of 0.3.0 saved, in which two attributes had other names."""
        renamed = {"checkpoints": "stop_epochs", "_contenders": "_complete"}
        vars(self).update({renamed.get(name, name): value for name, value in state.items()})

    @property
    def committed(self) -> int:
        """The epochs spent, with each running trial counted in full."""
        return self.spent + len(self.history.running) * self.epochs

    @property
    def proof_runs(self) -> int:
        return sum(proof.runs for proof in self.proofs)

    @property
    def proof_runs_to_start(self) -> int:
        planned = self.next_proof.runs if self.next_proof else 0
        return planned + sum(proof.most_to_start for proof in self.proofs)

    @property
    def room(self) -> int:
        """The epochs that new trials may still take."""
        return 0 if self.closed else max(self.limit - self.committed, 0)

    @property
    def finished(self) -> bool:
        return not (self.running or self.room >= self.epochs or self._proof_to_start())

    def verdict(self) -> Verdict | None:
        return self.proofs[-1].verdict() if self.proofs else None

    def not_out(self, trials: Iterable[int]) -> list[int]:
        """Keeps the trials whose setting has not, as a finalist, failed or lost to the defaults."""
        finalists = list(self.proofs[-1].evidence().items())[1:] if self.proofs else []
        out = {setting for setting, arm in finalists if arm.out}
        return [trial for trial in trials if not out or self._candidate(trial).setting not in out]

    def plan(self, limit: int, proof: ProofSize | None) -> None:
        """Search up to `limit` epochs in all, and then confirm. A proof that has begun is finished first."""
        self.limit, self.next_proof, self.closed = limit, proof, False

    def ask(self) -> Candidate | None:
        """The next trial, or None while there is none to start."""
        with _one_thread():
            if proof := self._proof_to_start():
                return self._ask_proof(proof)
            if self.room < self.epochs:
                return None
            if len(self.history.candidates) < len(self._points):
                return self.ask_given(len(self.history.candidates))
            return self._ask_strategy()

    def ask_given(self, index: int) -> Candidate:
        """The next trial, at one of the given points. Axes that the point leaves out are drawn at random."""
        values, known = self._points[index]
        position = self._generator().random(len(self.space))
        position[list(known)] = list(known.values())
        # The values as given: a trip through the cube would round them.
        exact = {name: values.get(name, drawn) for name, drawn in self.space.decode(position).items()}
        has_rabbits = self._strategy not in (random_search, tpe_search)
        rabbit = len(self.history.candidates) % self._population if has_rabbits else None
        move: Move = "given" if index < self._given else "earlier"
        return Candidate(self.started, rabbit, None, move, tuple(position.tolist()), exact)

    def start(self, candidate: Candidate) -> None:
        if candidate.move == "proof":
            self._start_proof_run(candidate)
        else:
            self.history.add(candidate)
            self._tried.add(repr(candidate.values))
            if candidate.move == "given":
                self._defaults = candidate
        self.running[candidate.trial] = candidate
        self.started += 1

    def awaits(self, trial: int, epoch: int) -> bool:
        """Whether `epoch` is a stop epoch at which the trial's score has not been observed yet."""
        return epoch in self.stop_epochs and trial in self.history.rows and (trial, epoch) not in self._observed

    def observe(self, trial: int, epoch: int, score: float) -> None:
        """Records a score at a stop epoch. Only the first report counts."""
        if self.awaits(trial, epoch):
            self._observed.add((trial, epoch))
            self._note(trial, self.stop_epochs.index(epoch), score)

    def goes_on(self, trial: int, epoch: int) -> bool:
        """Decides whether a trial continues after the stop epoch that was just observed.

        Given points never stop, nor does a trial that is the last chance of having a finalist. No trial stops at
        an epoch that has not been shown to rank trials.
        """
        only_possible_finalist = self.room < epoch and not self._contenders()
        if only_possible_finalist or self.running[trial].move in ("given", "earlier"):
            return True
        if not ranks_trials(self.history, self.stop_epochs.index(epoch)):
            return True
        with _one_thread():
            return could_win(self.history, self._surrogate, self.history.rows[trial])

    def tell(self, trial: int, fitness: float | None, cost: int | None = None, *, stopped: bool = False) -> None:
        """Records a trial's end: its fitness if it has one, and as `cost` the epochs spent, if not all."""
        candidate = self.running.pop(trial)
        fitness = fitness if fitness is not None and math.isfinite(fitness) else None
        if proof := self._proof_of.get(trial):
            proof.tell(trial, fitness)
            if proof.done:
                self._give_back(proof.size.runs - proof.runs)
            return
        self.history.running.remove(self.history.rows[trial])
        # At least 1, or trials that all fail at once would never use up the budget.
        self.spent += self.epochs if cost is None else max(cost, 1)
        if not stopped:
            self._note(trial, len(self.stop_epochs), NO_RESULT if fitness is None else fitness)
        if fitness is not None and candidate.move != "given":
            self._complete.append(trial)

    def ranked(self, trials: Sequence[int]) -> list[int]:
        """Sorts complete trials by forecast, the best first. That discounts a lucky score."""
        rows = [self.history.rows[trial] for trial in trials]
        expected = self.expected(self.history.positions()[rows])
        return [trials[index] for index in np.argsort(-expected, kind="stable")]

    def expected(self, positions: Array) -> Array:
        """Returns the model's forecast, on its own scale. There must be an observation."""
        with _one_thread():
            return self._surrogate.forecast().expected(positions)

    def explained(self) -> float:
        """The share of the scores' variance that the model forecasts for trials that it is not shown."""
        with _one_thread():
            return self._surrogate.forecast().posterior.explained()

    def _give_back(self, runs: int) -> None:
        """Opens the search again for the runs that a proof did not need. The next plan may price them better."""
        if runs:
            self.plan(self.limit + runs * self.epochs, self.next_proof)

    def _candidate(self, trial: int) -> Candidate:
        return self.history.candidates[self.history.rows[trial]]

    def _contenders(self, taken: Iterable[str] = ()) -> list[int]:
        """A complete trial of each setting that may be a finalist, other than those taken."""
        firsts = {self._candidate(trial).setting: trial for trial in reversed(self._complete)}
        barred = {*taken, self._defaults and self._defaults.setting}
        return self.not_out(sorted(trial for setting, trial in firsts.items() if setting not in barred))

    def _generator(self) -> np.random.Generator:
        return np.random.default_rng([self._seed, self.started])

    def _note(self, trial: int, stage: int, score: float) -> None:
        score = score if math.isfinite(score) else NO_RESULT
        self.history.observations.append(Observation(self.history.rows[trial], stage, score))

    def _ask_strategy(self) -> Candidate:
        budget, committed = self.limit / self.epochs, self.committed / self.epochs
        situation = Situation(self.history, self._surrogate, self._population, self._seed, budget, committed)
        for proposal in itertools.islice(self._strategy(situation, self._generator()), _ATTEMPTS_AT_NEW_VALUES):
            if repr(values := self.space.decode(proposal.position)) not in self._tried:
                break
        position = tuple(proposal.position.tolist())
        return Candidate(self.started, proposal.rabbit, proposal.parent, proposal.move, position, values)

    def _proof_to_start(self) -> Proof | None:
        """Returns the proof that the next trial belongs to, if there is one."""
        if self.proofs and self.proofs[-1].to_start:
            return self.proofs[-1]
        if not (self.next_proof and self._defaults) or self.room >= self.epochs:
            return None
        if any(self.awaits(trial, epoch) for trial in self.running for epoch in self.stop_epochs):
            return None  # A stop may yet pay for another trial.
        if not all(proof.done for proof in self.proofs):
            return None  # It may yet put a finalist out.
        if self.next_proof.known and self._defaults.trial in self.running:
            return None
        finalists = min(self.next_proof.finalists, len(self._contenders()))
        return self._new_proof(finalists) if finalists else None

    def _new_proof(self, finalists: int) -> Proof:
        """The planned proof, with the defaults entered. Their own trial was not picked for its score."""
        assert self.next_proof and self._defaults
        proof = Proof(dataclasses.replace(self.next_proof, finalists=finalists), tuple(self.proofs))
        trial = self._defaults.trial
        proof.enter(trial, self._defaults.setting)
        if proof.size.known and math.isfinite(score := self.history.scores()[self.history.rows[trial], -1]):
            proof.known[trial] = float(score)
        return proof

    def _ask_proof(self, proof: Proof) -> Candidate | None:
        """Returns the proof's next run. The defaults' start at once; finalists wait for the last trials to end."""
        parent = proof.short_arm
        if parent is None:
            if self.history.running:
                return None
            # A proof that an older release began may have more places than there are contenders.
            others = [trial for trial in self._complete if trial not in proof.arms]
            parent = self.ranked(self._contenders(proof.settings.values()) or others)[0]
        finalists = None if any(proof.arms.values()) else proof.size.finalists
        return dataclasses.replace(
            self._candidate(parent), trial=self.started, parent=parent, move="proof", finalists=finalists
        )

    def _start_proof_run(self, candidate: Candidate) -> None:
        """Adds a run to its proof. It decides nothing itself, so a replay has the proofs that were run."""
        assert candidate.parent is not None
        if not (self.proofs and self.proofs[-1].to_start):
            assert self.next_proof
            finalists = candidate.finalists or min(self.next_proof.finalists, len(self._complete))
            self.proofs.append(self._new_proof(finalists))
            self.next_proof, self.closed = None, True
        proof = self._proof_of[candidate.trial] = self.proofs[-1]
        proof.enter(candidate.parent, candidate.setting)
        proof.add_run(candidate.parent, candidate.trial)


def _one_thread() -> AbstractContextManager[object]:
    """Holds BLAS to one thread: the matrices are small, and the cores are busy with trials."""
    return _thread_pools().limit(limits=1, user_api="blas")
