"""Fits the length of a training under way to the time that it has."""

import bisect
from statistics import fmean

from aro_detector.data.views import new_views

_RECENT = 5
_SLACK = 0.02
"""The share of its time that a training may leave unused before it is made longer."""


class LengthFitter:
    """Times a training's epochs, and says how many fit. Those that show a new view are timed apart."""

    def __init__(self, seconds: float, lengths: tuple[int, int], reuse: int, after: float) -> None:
        """`after` is the work that follows the last epoch, in epochs that show a new view."""
        self._seconds, self._lengths, self._reuse, self._after = seconds, lengths, reuse, after
        self._times: dict[bool, list[float]] = {True: [], False: []}
        self._last: float | None = None

    def length(self, length: int, done: int, elapsed: float) -> int:
        """The length to go on with, after `done` of `length` epochs, at `elapsed` seconds from the start."""
        if self._last is not None:  # The first epoch also loads and compiles.
            self._times[new_views(self._reuse, length)[done - 1]].append(elapsed - self._last)
        self._last = elapsed
        recent = {new: fmean(times[-_RECENT:]) for new, times in self._times.items() if times}
        if done == length or not all(new in recent for new in (True, *new_views(self._reuse, length)[done:])):
            return length

        def end(epochs: int) -> float:
            rest = (recent.get(new, recent[True]) for new in new_views(self._reuse, epochs)[done:])
            return elapsed + sum(rest) + self._after * recent[True]

        if (1 - _SLACK) * self._seconds <= end(length) <= self._seconds:
            return length
        possible = range(max(self._lengths[0], done + 1), max(self._lengths[1], length) + 1)
        return possible[max(bisect.bisect(possible, self._seconds, key=end) - 1, 0)]
