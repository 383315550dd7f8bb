"""What the objectives of a stored run have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from aro_cluster.run.spec import RunSpec
from aro_cluster.trainers import Assignment, Training
from aro_cluster.trainers.space_edits import SpaceAndDefaults
from aro_datasets.dataset.shards import Manifest, ShardedDataset
from aro_datasets.schema import Summary
from aro_datasets.storage.cache import fetch
from aro_datasets.storage.store import worker_store


class StartingFile(NamedTuple):
    """What every trial starts from. The run keeps a copy: the user's may change, or be on one machine only."""

    data: bytes
    suffix: str
    model: str


@dataclass(frozen=True)
class RunObjective(ABC):
    spec: RunSpec
    run_location: str
    shards_location: str
    manifest: Manifest
    code: str | None = None

    shares_process: ClassVar[bool] = False

    @staticmethod
    @abstractmethod
    def space(spec: RunSpec, summary: Summary | None) -> SpaceAndDefaults:
        """Without `summary`, only to check the spec before the data is read."""

    @staticmethod
    def starting_file(spec: RunSpec) -> StartingFile | None:
        return None

    @abstractmethod
    def start(self, assignment: Assignment, checkpoint: bytes | None) -> Training: ...

    def check(self, gpu: bool = False) -> None:  # noqa: B027
        pass

    def trials_at_once(self, assignment: Assignment, most: int) -> int:
        return 1

    @property
    def dataset(self) -> ShardedDataset:
        return ShardedDataset(worker_store(self.shards_location), self.manifest)

    def stored(self, key: str) -> bytes:
        return fetch(worker_store(self.run_location), key)
