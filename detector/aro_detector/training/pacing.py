"""When to write a checkpoint, and doing so in the background."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

_WORK_PER_SAVE = 20

Write = Callable[[], None]


class CheckpointPacer:
    """Saves as often as it can while saving takes a twentieth of the time, whatever the device and the store."""

    def __init__(self) -> None:
        self._due = 0.0
        self._writer = ThreadPoolExecutor(1, "aro-checkpoint")
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        """Waits for the last write, so that it cannot land on top of whatever follows."""
        self._writer.shutdown()
        if not error:
            self.wait()

    def save_if_due(self, prepare: Callable[[], Write]) -> None:
        """Start a save if one is due. `prepare` takes the state now, and returns the function that writes it."""
        if self._writing:
            if not self._writing.done():
                return
            self._writing.result()
        if (began := time.monotonic()) >= self._due:
            self._writing = self._writer.submit(self._write, prepare(), began)

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _write(self, write: Write, began: float) -> None:
        write()
        now = time.monotonic()
        self._due = now + _WORK_PER_SAVE * (now - began)
