"""A run as its journal tells it."""

from typing import Any

from aro_cluster.run.journal import Journal
from aro_cluster.run.records import DriverStarted, Record, RunCreated, TrialEnded, TrialStarted
from aro_cluster.search.rabbits import RabbitSearch
from aro_cluster.search.space import Space
from aro_datasets.errors import AroError
from aro_datasets.store import Store, open_store

DATA_FOLDER = "data"


class Run:
    """Replay and live recording go through the same `_apply`, so a resumed run cannot differ."""

    def __init__(self, store: Store, journal: Journal, records: list[Record]) -> None:
        created = records[0]
        assert isinstance(created, RunCreated)
        self.store, self._journal = store, journal
        self.spec, self.defaults, self.shards = created.spec, created.defaults, created.shards
        self.search = RabbitSearch(
            Space(created.parameters),
            budget=self.spec.budget,
            population=self.spec.population,
            seed=self.spec.seed,
            given=[self.defaults],
            trial_cost=self.spec.epochs,
        )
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

    def record(self, record: Record) -> None:
        self._journal.append(record)
        self._apply(record)

    def _apply(self, record: Record) -> None:
        match record:
            case DriverStarted():
                self.driver = record
                self.search.budget = record.budget
                self.shards = record.moved_shards or self.shards
            case TrialStarted():
                self.started[record.candidate.trial] = record
                self.search.start(record.candidate)
            case TrialEnded():
                self.ended[record.trial] = record
                self.search.tell(record.trial, record.fitness, len(record.curve))

    def values(self, trial: int) -> dict[str, Any]:
        """Every hyperparameter of the trial, searched or fixed."""
        return self.defaults | self.started[trial].candidate.values

    @property
    def shards_location(self) -> str:
        return self.shards.location or self.store.locate(DATA_FOLDER)

    @property
    def weights_location(self) -> str | None:
        return self.spec.weights and self.store.locate(self.spec.weights)

    @property
    def complete(self) -> list[TrialEnded]:
        return [trial for trial in self.ended.values() if trial.status == "complete"]

    @property
    def best(self) -> TrialEnded | None:
        """The earlier trial wins a tie, so the defaults are never beaten by an equal."""
        return max(self.complete, key=lambda trial: (trial.fitness, -trial.trial), default=None)

    @property
    def baseline(self) -> TrialEnded | None:
        """The complete trial of the defaults."""
        return next((each for each in self.complete if self.started[each.trial].candidate.move == "given"), None)
