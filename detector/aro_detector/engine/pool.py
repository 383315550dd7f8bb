"""The warm engines of a process, lent to one trial after another, or to several at once."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch

from aro_detector.device.compilation import CompilingError
from aro_detector.device.lanes import DEVICE_GATE, Lane, Result
from aro_detector.device.memory import as_memory_error
from aro_detector.engine.step import Blueprint, Engine


class Bench:
    """A lane, with the engine that was last built in it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lane = device, Lane(device)
        self.engine: Engine | None = None

    def fits(self, blueprint: Blueprint) -> bool:
        return self.engine is not None and self.engine.blueprint == blueprint

    def prepare(self, blueprint: Blueprint, rule: str) -> None:
        if self.engine is None:
            self.engine = Engine(blueprint, self.lane)
        self.engine.prepare(rule)


class Workshop:
    def __init__(self) -> None:
        self._idle: list[Bench] = []
        self._lock = threading.Lock()

    @contextmanager
    def lend(self, blueprint: Blueprint, rule: str) -> Iterator[tuple[Engine, Lane]]:
        """Raises MemoryError when the device is full, after freeing all that is idle."""
        bench = self._take(blueprint)
        try:
            with as_memory_error():
                if not (bench.engine and bench.engine.is_prepared(rule)):
                    # A second rule warms up beside the first one's graph, and so needs the memory twice.
                    prepare = partial(bench.prepare, blueprint, rule)
                    self.with_room(lambda: bench.lane.submit(prepare, alone=True).result(), bench)
                assert bench.engine is not None
                yield bench.engine, bench.lane
        except (MemoryError, CompilingError):
            self.clear(bench)
            raise
        finally:
            with self._lock:
                self._idle.append(bench)

    def with_room(self, work: Callable[[], Result], *also: Bench) -> Result:
        """Run `work`. If the device is full, drop the idle engines and run it once more."""
        with suppress(MemoryError), as_memory_error():
            return work()
        self.clear(*also)
        with as_memory_error():
            return work()

    def clear(self, *also: Bench) -> None:
        """Drop the idle engines."""
        with self._lock:
            if stale := [*also, *(bench for bench in self._idle if bench.engine)]:
                # Dropping a graph frees device memory, which must not happen during a capture.
                with DEVICE_GATE.alone():
                    for bench in stale:
                        bench.engine = None
                        bench.lane.forget_graphs()
                    gc.collect()
                    torch.cuda.empty_cache()

    def _take(self, blueprint: Blueprint) -> Bench:
        with self._lock:
            if fitting := [bench for bench in self._idle if bench.fits(blueprint)]:
                self._idle.remove(fitting[-1])
                return fitting[-1]
            # A lane of the CPU has no stream, and could capture nothing for a GPU.
            if spare := [bench for bench in self._idle if bench.device == blueprint.runtime.device]:
                self._idle.remove(bench := spare[-1])
            else:
                bench = Bench(blueprint.runtime.device)
        self.clear(*[bench] if bench.engine else [])
        return bench


WORKSHOP = Workshop()
