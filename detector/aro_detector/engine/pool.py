"""The warm engines of a process, lent to one trial after another, or to several at once."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch

from aro_detector.device.compilation import CompilingError
from aro_detector.device.lanes import DEVICE_GATE, Lane
from aro_detector.device.memory import as_memory_error
from aro_detector.engine.step import Engine, EngineSpec


class _Entry:
    """A lane, with the engine that was last built in it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lane = device, Lane(device)
        self.engine: Engine | None = None

    def fits(self, spec: EngineSpec) -> bool:
        return self.engine is not None and self.engine.spec.matches(spec)

    def prepare(self, spec: EngineSpec, rule: str) -> None:
        if self.engine is None:
            self.engine = Engine(spec, self.lane)
        self.engine.prepare(rule)


class EnginePool:
    """Keeps the engines that no training is using, and drops them when the device is full."""

    def __init__(self) -> None:
        self._idle: list[_Entry] = []
        self._lock = threading.Lock()

    @contextmanager
    def lend(self, spec: EngineSpec, rule: str) -> Iterator[tuple[Engine, Lane]]:
        """Lend an engine that is ready for an update rule. Raises MemoryError if the device is full."""
        entry = self._take(spec)
        try:
            with as_memory_error():
                if not (entry.engine and entry.engine.is_prepared(rule)):
                    # A second rule warms up beside the first one's graph, and so needs the memory twice.
                    prepare = partial(entry.prepare, spec, rule)
                    self.with_room(lambda: entry.lane.submit(prepare, alone=True).result(), entry)
                assert entry.engine is not None
                yield entry.engine, entry.lane
        except (MemoryError, CompilingError):
            self.clear(entry)
            raise
        finally:
            with self._lock:
                self._idle.append(entry)

    def with_room[Result](self, work: Callable[[], Result], *also: _Entry) -> Result:
        """Run `work`. If the device is full, drop the idle engines and run it once more."""
        with suppress(MemoryError), as_memory_error():
            return work()
        self.clear(*also)
        with as_memory_error():
            return work()

    def clear(self, *also: _Entry) -> None:
        """Drop the idle engines."""
        with self._lock:
            if stale := [*also, *(entry for entry in self._idle if entry.engine)]:
                # Dropping a graph frees device memory, which must not happen during a capture.
                with DEVICE_GATE.alone():
                    for entry in stale:
                        entry.engine = None
                        entry.lane.forget_graphs()
                    gc.collect()
                    torch.cuda.empty_cache()

    def _take(self, spec: EngineSpec) -> _Entry:
        with self._lock:
            if fitting := [entry for entry in self._idle if entry.fits(spec)]:
                self._idle.remove(fitting[-1])
                return fitting[-1]
            # A lane of the CPU has no stream, and could capture nothing for a GPU.
            if spare := [entry for entry in self._idle if entry.device == spec.runtime.device]:
                self._idle.remove(entry := spare[-1])
            else:
                entry = _Entry(spec.runtime.device)
        self.clear(*[entry] if entry.engine else [])
        return entry


ENGINES = EnginePool()
