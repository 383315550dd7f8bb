"""What each driver had to say, kept with the run."""

import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from aro_cluster.display.output import duration, scores
from aro_cluster.run.records import DriverStarted, TrialEnded
from aro_cluster.search.history import Candidate
from aro_datasets.redaction import redacted
from aro_datasets.store import Store

_FOLDER = "logs"
_FOLLOW_SECONDS = 0.5


def log_key(driver: DriverStarted) -> str:
    return f"{_FOLDER}/{datetime.fromtimestamp(driver.time, UTC):%Y%m%dT%H%M%S.%f}-{driver.id}.txt"


class Log:
    def __init__(self) -> None:
        self.lines: list[tuple[float, str]] = []

    def add(self, text: str) -> None:
        self.lines.append((time.time(), redacted(text)))

    def to_bytes(self) -> bytes:
        lines = (f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%SZ}  {text}\n" for at, text in self.lines[:])
        return "".join(lines).encode(errors="replace")


class LogReader:
    """`only` is a driver's id."""

    def __init__(self, store: Store, only: str = "") -> None:
        self._store, self._ending = store, f"{only}.txt"
        self._last, self._lines_read = "", 0

    def follow(self, show: Callable[[str], None], is_over: Callable[[], bool]) -> str:
        """Returns the last line."""
        line, over = "", False
        while not over:
            over = is_over()
            for line in self._new_lines():
                show(line)
            time.sleep(0 if over else _FOLLOW_SECONDS)
        return line

    def _new_lines(self) -> Iterator[str]:
        for name in self._store.names(_FOLDER):
            if name >= self._last and name.endswith(self._ending):
                lines = self._store.read(f"{_FOLDER}/{name}").decode(errors="replace").splitlines()
                yield from lines[self._lines_read if name == self._last else 0 :]
                self._last, self._lines_read = name, len(lines)


def ending_line(trial: TrialEnded, candidate: Candidate) -> str:
    origins = {"given": "defaults", "proof": f"trial {candidate.parent} on a fresh seed"}
    name = f"Trial {trial.trial} ({origins.get(candidate.move, candidate.move)})"
    if trial.fitness is None:
        return f"{name} {trial.status}: {trial.cause}"
    figures = scores(trial.fitness, trial.final("map50"), trial.final("map50_95"))
    return f"{name}: {figures} in {duration(trial.seconds)}"
