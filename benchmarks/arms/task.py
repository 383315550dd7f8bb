"""What every arm is given, and the steps that they share."""

import math
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from contenders.job import Job
from contest import Result, Row, Scores, measure
from harness import run_watched

FRESH_SEED = 1000
"""No search trains on it."""
_POLL_SECONDS = 10
"""Reading the processes' memory more often would take a share of the arm's cores."""


class Spent(NamedTuple):
    scores: dict[str, Scores]
    """By split."""
    seconds: float
    details: dict[str, Any]


class Task(NamedTuple):
    job: Job
    """The data, the cores and the arm's own folder."""
    seconds: float

    @property
    def folder(self) -> Path:
        return Path(self.job.folder)

    def sized(self, imgsz: int, epochs: int, **more: Any) -> Job:
        return msgspec.structs.replace(self.job, imgsz=imgsz, epochs=epochs, **more)

    def train(self, row: Row, job: Job) -> Result:
        """One training in a fresh process, on the fresh seed."""
        return measure(row._replace(options=row.options | {"seed": FRESH_SEED}), job, math.inf, self.folder)

    def run(self, *command: object, limit: float) -> float:
        """Runs a Python module with an empty cache. Returns its seconds, and raises TimeoutError at the limit."""
        environment = {"ARO_CACHE_DIR": str(self.folder / "cache")}
        return run_watched([[sys.executable, "-m", *command]], environment, limit, poll=_POLL_SECONDS).seconds

    def search(self, program: str, job: Job) -> float:
        """Runs a module of `contenders` until the time is up."""
        began = time.monotonic()
        with suppress(TimeoutError):
            self.run(f"contenders.{program}", msgspec.json.encode(job).decode(), limit=self.seconds)
        return time.monotonic() - began
