"""A lane is a thread with a CUDA stream. The work of several lanes overlaps on one GPU.

Off CUDA nothing is captured, and work is done by whoever asks for its result. A second thread would bring a
second OpenMP team, and then neither spins: a step takes a quarter longer.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

_WARM_UPS = 2


class Gate:
    """A lock that any number can hold together, or one alone. Whoever waits to be alone goes first."""

    def __init__(self) -> None:
        self._turnstile = threading.Lock()
        self._emptied = threading.Condition()
        self._inside = 0

    @contextmanager
    def together(self) -> Iterator[None]:
        with self._turnstile, self._emptied:
            self._inside += 1
        try:
            yield
        finally:
            with self._emptied:
                self._inside -= 1
                self._emptied.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._turnstile:
            with self._emptied:
                self._emptied.wait_for(lambda: not self._inside)
            yield


DEVICE_GATE = Gate()
"""Held by all work on the device. A capture holds it alone, because it synchronises the whole device."""


class _Deferred[Result](Future[Result]):
    def __init__(self, work: Callable[[], Result]) -> None:
        super().__init__()
        self._work = work

    def result(self, timeout: float | None = None) -> Result:
        return self._work()


class Lane:
    """Runs work on a device, in its own thread and stream, and captures it as graphs."""

    def __init__(self, device: torch.device | None = None) -> None:
        """Without a device it has no stream, which suits work that is done only once."""
        self._thread: ThreadPoolExecutor | None = None
        self._stream = self._copy_stream = None
        self._graph_memory: Any = None
        self._graphs: list[torch.cuda.CUDAGraph] = []
        if device and device.type == "cuda":
            self._thread = ThreadPoolExecutor(1, "aro-lane")
            # Torch deals streams out of a ring of 32 for each priority, so a lane is kept and never replaced.
            self._stream, self._copy_stream = torch.cuda.Stream(device), torch.cuda.Stream(device, priority=-1)
        self.forget_graphs()

    def submit[Result](self, work: Callable[[], Result], *, alone: bool = False) -> Future[Result]:
        """Run `work` in the lane. Ask for the result once; when it is there, the device is done too."""

        def run() -> Result:
            with DEVICE_GATE.alone() if alone else DEVICE_GATE.together(), self._on(self._stream):
                result = work()
                self.wait()
                return result

        return self._thread.submit(run) if self._thread else _Deferred(run)

    def captured[Result](self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Capture `work` as a CUDA graph. Call this in the lane, alone. Warming up runs `work`, with its effects.

        Replays repeat its kernels on the same tensors, and return the same object. The lane's graphs share
        their scratch memory, so a result holds only until a graph that was captured before it is replayed.
        """
        assert self._stream is not None
        for _ in range(_WARM_UPS):
            work()
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with torch.cuda.graph(graph, self._graph_memory, self._stream, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Result:
            graph.replay()
            return result

        return replay

    def forget_graphs(self) -> None:
        """Destroy all of the lane's graphs now, whoever still refers to them.

        A graph's end frees its stream's cuBLAS workspace, which later graphs would be using (pytorch#193402).
        """
        while self._graphs:
            self._graphs.pop().reset()
        if self._stream is not None:  # Torch cannot reuse the memory pool of graphs that have all ended.
            self._graph_memory = torch.cuda.graph_pool_handle()

    def copying(self) -> AbstractContextManager[object]:
        """Puts another thread's uploads on a stream that overlaps the lane's."""
        return self._on(self._copy_stream)

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    @staticmethod
    def _on(stream: torch.cuda.Stream | None) -> AbstractContextManager[object]:
        return nullcontext() if stream is None else torch.cuda.stream(stream)
