"""Finds the trials that have hung, judging each by its own pace."""

import math
from dataclasses import dataclass

_PACES = 10
_LEAST_TIMES_AT_START = 30
"""Before its first epoch, a trial on a new node also downloads, decodes and compiles."""
_LONGEST_TICK = 2.0


@dataclass
class _Watched:
    length: int
    heard: float
    slowest: float | None = None


class Watchdog:
    """Times the silence of each trial.

    Its clock runs only while it is ticked, so a driver that waited or slept blames no trial.
    """

    def __init__(self, least_seconds: float) -> None:
        self._least, self._now = least_seconds, 0.0
        self._watched: dict[int, _Watched] = {}
        self._slowest_start, self._length_of_slowest = 0.0, 0

    def began(self, trial: int, length: int) -> None:
        self._watched[trial] = _Watched(length, self._now)

    def heard(self, trial: int) -> None:
        if watched := self._watched.get(trial):
            silence, watched.heard = self._now - watched.heard, self._now
            if watched.slowest is None and silence >= self._slowest_start:
                self._slowest_start, self._length_of_slowest = silence, watched.length
            watched.slowest = max(watched.slowest or 0, silence)

    def forget(self, trial: int) -> None:
        self._watched.pop(trial, None)

    def tick(self, seconds: float) -> dict[int, float]:
        """Moves the clock on. Returns the trials that have hung, with their silence, and forgets them."""
        self._now += min(seconds, _LONGEST_TICK)
        silences = {trial: self._now - each.heard for trial, each in self._watched.items()}
        hung = {
            trial: silence for trial, silence in silences.items() if silence > self._limit(self._watched[trial])
        }
        for trial in hung:
            self.forget(trial)
        return hung

    def _limit(self, watched: _Watched) -> float:
        if watched.slowest is not None:
            # A neighbour's start, with its compilation, can hold up a shared GPU.
            return max(self._least, _PACES * watched.slowest, 2 * self._slowest_start)
        if not self._length_of_slowest:
            return math.inf
        # A function that reports only at its end takes longer in a longer training.
        longer = max(watched.length / self._length_of_slowest, 1)
        return max(_LEAST_TIMES_AT_START * self._least, _PACES * longer * self._slowest_start)
