"""How many trainings should share a device, found by trying."""

import threading
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from aro_detector.device.lanes import Lane
from aro_detector.device.memory import free_memory
from aro_detector.engine.pool import ENGINES
from aro_detector.engine.step import Engine
from aro_detector.training.trainer import Trainer

_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)
_WORTHWHILE_GAIN = 1.07
_HEADROOM = 1.5
"""Room for a trial's copies of its state, and for other update rules' graphs."""
_ROUNDS = 3


def best_count(throughput: Callable[[int], float | None], most: int) -> int:
    """The count after which more gain too little. `throughput` gives None for a count that does not fit."""
    best, best_rate = 1, 0.0
    for count in _COUNTS:
        rate = throughput(count) if count <= most else None
        if rate is None or rate < best_rate * _WORTHWHILE_GAIN:
            break
        best, best_rate = count, rate
    return best


def trials_at_once(trainer: Trainer, most: int) -> int:
    """Find how many trials to run at once, by timing ever more copies. Their engines stay warm for the search."""
    if most < 2 or not trainer.runtime.packs:
        return 1
    with ExitStack() as borrowed:
        best = best_count(_Copies(trainer, borrowed).throughput, most)
    with ExitStack() as kept:
        for _ in range(best):
            kept.enter_context(trainer.engine())
        ENGINES.clear()
    return best


class _Copies:
    """Copies of one training, each in its own engine."""

    def __init__(self, trainer: Trainer, borrowed: ExitStack) -> None:
        self._trainer, self._borrowed = trainer, borrowed
        self._members: list[tuple[Engine, Lane]] = []
        self._device = trainer.runtime.device
        self._free_at_first = free_memory(self._device)

    def throughput(self, count: int) -> float | None:
        """Blocks of images a second, with `count` trainings at once."""
        used = self._free_at_first - free_memory(self._device)
        if self._members and used / len(self._members) * count * _HEADROOM > self._free_at_first:
            return None
        try:
            while len(self._members) < count:
                self._members.append(self._borrowed.enter_context(self._trainer.engine()))
        except MemoryError:
            return None
        return count / min(timeit.repeat(self._train_a_block_each, repeat=_ROUNDS, number=1))

    def _train_a_block_each(self) -> None:
        arguments = self._trainer.settings, 0, threading.Event(), 1
        for running in [lane.submit(partial(engine.train, *arguments)) for engine, lane in self._members]:
            running.result()
