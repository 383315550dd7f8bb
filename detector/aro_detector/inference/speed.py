"""The work and the latency of networks, before they are trained."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from aro_datasets.errors import MissingObjectError
from aro_datasets.storage.cache import cache_folder
from aro_datasets.storage.store import FolderStore
from aro_detector.config.settings import TrainOptions
from aro_detector.inference.latency_file import Latencies
from aro_detector.inference.speed_curve import estimated_ms, next_to_time
from aro_detector.inference.stand_in import StandIn
from aro_detector.inference.timing import fastest_ms, others_cpu_seconds, this_machine
from aro_detector.training.weights import Weights

_BUSY_CORES = 0.5
"""A time that was taken beside more other work than this is too long to keep."""
_VERSION = 2
"""Raise it when a network's layers or the way of timing change, so that the cache's figures are left behind."""


class Speed(msgspec.Struct, frozen=True):
    """Of one square image, in the graph that `aro convert` writes."""

    gflops: float
    ms: float


class Speeds(NamedTuple):
    machine: str
    by_network: list[dict[int, Speed]]
    """By image size."""


def speeds(
    networks: Sequence[tuple[TrainOptions, Weights | None]],
    sizes: Sequence[int],
    classes: int,
    *,
    file: Path | None = None,
    limit_ms: float | None = None,
) -> Speeds:
    """Measure networks, each with its start, on this machine. With `file`, the times are those that it holds.

    A few sizes are timed, and those next to `limit_ms`. The rest are estimated from their work.
    """
    stand_ins = (StandIn(options, start, classes) for options, start in networks)
    if file is None:
        return Speeds(this_machine(), [Meter(each).measured(sizes, limit_ms) for each in stand_ins])
    latencies = Latencies.read(file)
    times = [latencies.of(options.architecture, classes, file) for options, _ in networks]
    pairs = zip(stand_ins, times, strict=True)
    return Speeds(latencies.machine, [Meter(each).estimated(sizes, timed) for each, timed in pairs])


class _Figures(msgspec.Struct):
    gflops: dict[int, float] = {}
    ms: dict[int, float] = {}


class Meter:
    """Measures one network, and keeps each figure in the node cache."""

    def __init__(self, network: StandIn) -> None:
        self._network, self._store, self._figures = network, FolderStore(cache_folder() / "speeds"), _Figures()
        architecture = msgspec.structs.replace(network.architecture, frozen=False)
        facts = _VERSION, architecture, network.classes, this_machine(), str(torch.__version__)
        self._key = f"{hashlib.sha256(msgspec.json.encode(facts)).hexdigest()}.json"
        self._disturbed: set[int] = set()
        with suppress(MissingObjectError, msgspec.DecodeError):
            self._figures = msgspec.json.decode(self._store.read(self._key), type=_Figures)

    def gflops(self, size: int) -> float:
        if size not in self._figures.gflops:
            self._figures.gflops[size] = self._network.gflops(size)
            self._keep()
        return self._figures.gflops[size]

    def time(self, size: int) -> float:
        """Time a size, whatever the cache holds."""
        graph, began, others = self._network.graph(size), time.monotonic(), others_cpu_seconds()
        self._figures.ms[size] = fastest_ms(graph, size)
        if others_cpu_seconds() - others > _BUSY_CORES * (time.monotonic() - began):
            self._disturbed.add(size)
        self._keep()
        return self._figures.ms[size]

    def forget_times(self) -> None:
        self._figures.ms.clear()

    def measured(self, sizes: Sequence[int], limit_ms: float | None) -> dict[int, Speed]:
        while size := next_to_time(sizes, self._figures.ms, self.gflops, limit_ms):
            self.time(size)
        return self.estimated(sizes, self._figures.ms)

    def estimated(self, sizes: Sequence[int], timed: dict[int, float]) -> dict[int, Speed]:
        return {size: Speed(self.gflops(size), estimated_ms(size, timed, self.gflops)) for size in sizes}

    def _keep(self) -> None:
        quiet = {size: ms for size, ms in self._figures.ms.items() if size not in self._disturbed}
        self._store.write(self._key, msgspec.json.encode(_Figures(self._figures.gflops, quiet)))
