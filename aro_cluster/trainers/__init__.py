"""An objective turns hyperparameters into a stream of per-epoch metrics. The search knows no more of it."""

from collections.abc import Generator, Mapping
from typing import Any, Protocol

import msgspec

from aro_cluster.run.records import Hardware
from aro_detector.config.settings import Fitness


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
    record: float | None = None
    """The fitness that makes its weights worth keeping. None means any."""
    gpu: bool = False
    """Whether it was given a GPU. It must then raise UnusableGpuError rather than train on the CPU."""


class Training(Protocol):
    @property
    def hardware(self) -> Hardware:
        """Final once an epoch has ended."""

    def epochs(self) -> Generator[Mapping[str, float], None, None]:
        """`map50` and `map50_95`, or else `fitness`, and any more, for each epoch left.

        A FloatingPointError means divergence, and a MemoryError that the trial needs more of its device.
        """

    def checkpoint(self) -> bytes | None:
        """Called between epochs. None if it could not go on from here."""

    def by_class(self) -> list[float | None]:
        """Each class's AP50-95, if known. Called after the last epoch, like the two below."""

    def weights(self) -> bytes | None: ...

    def test_scores(self) -> Mapping[str, float] | None:
        """`map50` and `map50_95` on the test split, if there is one."""


class Objective(Protocol):
    """It is sent to the workers, so it must be picklable."""

    @property
    def shares_process(self) -> bool:
        """Whether the trials on a GPU are threads of one process."""

    def check(self, gpu: bool = False) -> None:
        """Raises what would keep it from starting on this machine, and with `gpu` on its visible GPU."""

    def start(self, assignment: Assignment, checkpoint: bytes | None) -> Training: ...

    def trials_at_once(self, assignment: Assignment, most: int) -> int:
        """How many trials like this one should share this worker's GPU."""
