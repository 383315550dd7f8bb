"""An objective turns hyperparameters into a stream of per-epoch metrics. The search knows no more of it."""

from collections.abc import Generator, Mapping
from typing import Any, Protocol

import msgspec

from aro_cluster.run.records import Hardware
from aro_detector.settings import Fitness


class Assignment(msgspec.Struct, frozen=True):
    trial: int
    seed: int
    values: dict[str, Any]
    epochs: int
    fitness: Fitness
    threads: int
    repeats: float = 1
    """About how many trials of the search this device will train."""
    checkpoints: tuple[int, ...] = ()
    """The epochs after which the trial may be stopped."""
    scores_test: bool = False


class Training(Protocol):
    hardware: Hardware

    def epochs(self) -> Generator[Mapping[str, float], None, None]:
        """`map50`, `map50_95` and any more, for each epoch left.

        A FloatingPointError means divergence, and a MemoryError that the trial needs more of its device.
        """

    def checkpoint(self) -> bytes:
        """Called between epochs."""

    def test_scores(self) -> Mapping[str, float] | None:
        """`map50` and `map50_95` on the test split, if there is one. Called after the last epoch."""


class Objective(Protocol):
    """It is sent to the workers, so it must be picklable. Trials that share a GPU are threads of one process."""

    def start(self, assignment: Assignment, checkpoint: bytes | None) -> Training: ...

    def trials_at_once(self, assignment: Assignment, most: int) -> int:
        """How many trials like this one should share this worker's GPU."""
