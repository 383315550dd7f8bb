"""When to write a checkpoint."""

import time
from collections.abc import Callable

_WORK_PER_SAVE = 20


class CheckpointPacer:
    """Saves as often as it can while saving takes a twentieth of the time, whatever the device and the store."""

    def __init__(self) -> None:
        self._due = 0.0

    def save_if_due(self, save: Callable[[], None]) -> None:
        began = time.monotonic()
        if began >= self._due:
            save()
            now = time.monotonic()
            self._due = now + _WORK_PER_SAVE * (now - began)
