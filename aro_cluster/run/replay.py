"""A run in memory, rebuilt by replaying its journal."""

import math
import shlex
import threading
from functools import partial
from typing import Any

from aro_cluster.run.journal import Journal
from aro_cluster.run.records import (
    DriverStarted,
    Planned,
    Record,
    RunCreated,
    StageBegan,
    TimeRanOut,
    TrialEnded,
    TrialPassed,
    TrialStarted,
)
from aro_cluster.run.spec import DEFAULT_BUDGET, RunSpec, is_budget
from aro_cluster.search.history import Candidate
from aro_cluster.search.search import STRATEGIES, Search
from aro_cluster.search.space import Space
from aro_cluster.search.staged.levers import Regime
from aro_cluster.search.staged.search import StagedSearch
from aro_datasets.errors import AroError
from aro_datasets.storage.store import Store, open_store

DATA_FOLDER = "data"


def first_record(store: Store) -> RunCreated | None:
    """Reads how the store's run was created, and no other record."""
    created = Journal(store).first()
    return created if isinstance(created, RunCreated) else None


class Run:
    """All that a journal's records add up to: the spec, the trials and the search.

    Replay and live recording go through the same `_apply`, so a resumed run cannot differ.
    """

    def __init__(self, store: Store, journal: Journal, records: list[Record]) -> None:
        created = records[0]
        assert isinstance(created, RunCreated)
        self.store, self._journal = store, journal
        self.revision, self.predates_recipes = created.revision, created.predates_recipes
        self.spec = (RunSpec.from_former if self.predates_recipes else RunSpec.from_flat)(created.spec)
        self.defaults, self.shards = created.defaults, created.shards
        self.strategy, self.code = created.strategy, created.code
        self.limits_follow_data = created.limits_follow_data
        self.lock = threading.Lock()
        """Other threads hold it while they read."""
        self.levers, self.earlier = created.levers, created.earlier
        spec, space = self.spec, Space(created.parameters)
        new_search = partial(
            Search,
            budget=spec.budget,
            population=spec.population,
            seed=spec.seed,
            strategy=STRATEGIES[self.strategy],
        )
        self.staged = StagedSearch(space, new_search) if self.levers else None
        self.course = self.staged or new_search(
            space, given=[self.defaults], earlier=self.earlier, epochs=spec.epochs, stop_epochs=created.stop_epochs
        )
        """The whole search, with its proofs."""
        self.budget, self.time_limit = self.spec.budget, self.spec.time_limit
        self.planned = self.out_of_time = False
        """Whether there is a plan, and whether the time ran out, under the present limits."""
        self._seconds_used = self._last_time = 0.0
        self.record_fitness: float | None = None
        self.spent_at_record = 0
        """The search's epochs when the best fitness last rose, or when the limits did."""
        self.driver: DriverStarted | None = None
        self.started: dict[int, TrialStarted] = {}
        self.ended: dict[int, TrialEnded] = {}
        for record in records[1:]:
            self._apply(record)

    @classmethod
    def create(cls, store: Store, created: RunCreated) -> "Run":
        journal = Journal(store)
        journal.append(created)
        return cls(store, journal, [created])

    @classmethod
    def find(cls, store: Store) -> "Run | None":
        journal = Journal(store)
        records = journal.read()
        return cls(store, journal, records) if records else None

    @classmethod
    def open(cls, location: str) -> "Run":
        store = open_store(location)
        run = cls.find(store)
        if run is None:
            raise AroError(
                f"There is no run at {store.location}. Give the place that `aro search --out` was given."
            )
        return run

    @property
    def search(self) -> Search:
        """The part of the search that moves hyperparameters. Unless it is staged, that is all of it."""
        return self.course.tuning if isinstance(self.course, StagedSearch) else self.course

    def record(self, record: Record) -> None:
        self._journal.append(record)
        with self.lock:
            self._apply(record)

    def _apply(self, record: Record) -> None:
        assert not isinstance(record, RunCreated)
        search = self.search
        match record:
            case DriverStarted():
                self.driver, self._last_time = record, record.time
                self.shards, self.code = record.moved_shards or self.shards, record.mended_code or self.code
                if record.graphs is not None:
                    self.spec = self.spec.with_options(graphs=record.graphs)
                if (record.budget, record.time_limit) != (self.budget, self.time_limit):
                    self.budget, self.time_limit = record.budget, record.time_limit
                    self.planned = self.out_of_time = False
                    self.spent_at_record = search.spent
                    if self.staged:
                        self.staged.extend()
                    else:
                        proved = search.proof_runs * self.spec.proof_epochs
                        search.plan(self.budget * search.epochs - proved, search.next_proof)
            case StageBegan():
                assert self.staged
                self.staged.begin(record.stage)
            case Planned():
                self.planned = True
                search.plan(record.limit, record.proof)
            case TimeRanOut():
                self.out_of_time = True
            case TrialStarted():
                self.started[record.candidate.trial] = record
                self.course.start(record.candidate)
            case TrialPassed():
                search.observe(record.trial, record.epoch, record.fitness)
            case TrialEnded():
                self.ended[record.trial] = record
                stopped = record.status == "stopped"
                if stopped:
                    search.observe(record.trial, len(record.curve), record.curve[-1]["fitness"])
                cost = len(record.curve) if self.staged else self.cost(record)
                self.course.tell(record.trial, record.fitness, cost, stopped=stopped)
                best = -math.inf if self.record_fitness is None else self.record_fitness
                if record.fitness is not None and record.fitness > best and not self.is_proof(record.trial):
                    self.spent_at_record, self.record_fitness = search.spent, record.fitness
        if self._last_time:
            self._seconds_used = self.seconds_used(record.time)
            self._last_time = max(self._last_time, record.time)

    def seconds_used(self, now: float = 0.0) -> float:
        """How long drivers have run: each up to its last record, and the present one up to `now`."""
        return self._seconds_used + max(now - self._last_time, 0)

    def is_proof(self, trial: int) -> bool:
        return self.started[trial].candidate.move == "proof"

    def usual_length(self, candidate: Candidate) -> int:
        """The epochs that the spec gives a trial of this kind."""
        return self.spec.proof_epochs if candidate.move == "proof" else self.spec.epochs

    def length(self, trial: int) -> int:
        """The trial's epochs, if it completes."""
        started, ended = self.started[trial], self.ended.get(trial)
        if started.spare is not None and ended and ended.status == "complete":
            return len(ended.curve)
        return self.planned_length(trial)

    def planned_length(self, trial: int) -> int:
        return self.started[trial].epochs or self.usual_length(self.started[trial].candidate)

    def resume_command(self, address: str | None = None) -> str:
        """The command that goes on with this run, by default where it last ran."""
        address = address or (self.driver.address if self.driver else None)
        return shlex.join(["aro", "resume", self.store.location, *(["--address", address] if address else [])])

    def cost(self, trial: TrialEnded) -> int:
        """What the trial took from the budget, in epochs."""
        # A user's function may complete its training without reporting each epoch.
        epochs = self.length(trial.trial) if trial.status == "complete" else len(trial.curve)
        return math.ceil(self.cost_of_epochs(trial.trial, epochs))

    def cost_of_epochs(self, trial: int, epochs: int) -> float:
        length = self.planned_length(trial)
        return (self.started[trial].cost or length) * epochs / length

    @property
    def spent(self) -> int:
        """What the trials that have ended took from the budget. One that failed at once takes an epoch."""
        return sum(max(self.cost(each), 1) for each in self.ended.values())

    @property
    def has_budget(self) -> bool:
        return is_budget(self.budget, self.time_limit)

    @property
    def any_sound(self) -> bool:
        """Whether a trial has ended without a fault."""
        return not all(trial.broke for trial in self.ended.values())

    def values(self, trial: int) -> dict[str, Any]:
        """Every hyperparameter of the trial, searched or fixed."""
        values = self.started[trial].candidate.values
        return values | {"epochs": self.length(trial)} if self.staged else self.defaults | values

    def regime(self, trial: int) -> Regime:
        """The network, size and length of a staged search's trial."""
        assert self.levers
        return self.levers.regime_of(self.values(trial))

    @property
    def over(self) -> bool:
        """Whether the budget or the time is spent."""
        return self.course.finished or self.out_of_time

    @property
    def likely_trainings(self) -> int:
        """The budget, or a guess where only the time limits the run."""
        return self.budget if self.has_budget else DEFAULT_BUDGET

    @property
    def shards_location(self) -> str:
        return self.shards.location or self.store.locate(DATA_FOLDER)

    @property
    def complete(self) -> list[TrialEnded]:
        return [trial for trial in self.ended.values() if trial.status == "complete"]

    @property
    def ranking(self) -> list[TrialEnded]:
        """The search's complete trials by fitness. The earlier wins a tie, so no equal beats the defaults."""
        searched = [trial for trial in self.complete if not self.is_proof(trial.trial)]
        return sorted(searched, key=lambda trial: (trial.fitness, -trial.trial), reverse=True)

    @property
    def best(self) -> TrialEnded | None:
        return next(iter(self.ranking), None)

    @property
    def baseline(self) -> TrialEnded | None:
        """The latest complete trial of the defaults."""
        given = (each for each in reversed(self.complete) if self.started[each.trial].candidate.move == "given")
        return next(given, None)
