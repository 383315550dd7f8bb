"""An objective turns hyperparameters into a stream of per-epoch metrics. The search knows no more of it."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from aro_cluster.run.records import Hardware


class Training(Protocol):
    hardware: Hardware

    def epochs(self) -> Iterator[Mapping[str, float]]:
        """`map50`, `map50_95` and any more, for each epoch left. A FloatingPointError means divergence."""

    def checkpoint(self) -> bytes:
        """Called between epochs."""


class Objective(Protocol):
    """It is sent to the workers, so it must be picklable."""

    def start(self, values: Mapping[str, Any], seed: int, threads: int, checkpoint: bytes | None) -> Training: ...
