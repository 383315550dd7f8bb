"""A driver's hold on a run: its record in the journal, its heartbeat, and requests to stop."""

import math
import threading
import time

import msgspec

from aro_cluster.run.heartbeat import (
    FRESH_SECONDS,
    INTERVAL_SECONDS,
    Progress,
    heartbeat_key,
    live_heartbeat,
    stop_key,
)
from aro_cluster.run.journal import TakenOverError, refuse_unsafe_store
from aro_cluster.run.records import DriverStarted
from aro_cluster.run.replay import Run
from aro_cluster.run.submissions import submission_key
from aro_datasets.errors import AroError, StoreError

_POLL_SECONDS = 0.5
_SLOWEST_ANSWER_SECONDS = 3


class StopRequested(KeyboardInterrupt):
    """`aro stop` has asked the driver to stop."""


def refuse_second_driver(run: Run) -> None:
    if run.driver and live_heartbeat(run.store, run.driver):
        raise AroError(
            f"{run.store.location} is being run by process {run.driver.pid} on {run.driver.host}. If that has "
            f"died, wait {FRESH_SECONDS} s for its heartbeat to lapse, or use `aro resume --force`."
        )


class Lease:
    """Claims a run for a driver, and shows others that the driver lives."""

    def __init__(self, run: Run, driver: DriverStarted, progress: Progress) -> None:
        self._run, self._store, self._driver, self._progress = run, run.store, driver, progress
        self._written = self._answered = -math.inf
        self._outage: StoreError | None = None
        self.stop_requested = False

    @property
    def store_answers(self) -> bool:
        """Whether the driver has reached the run's store in the last few seconds."""
        return time.monotonic() - self._answered < _SLOWEST_ANSWER_SECONDS

    def take(self) -> None:
        """Records the driver in the journal, which shuts out any other."""
        refuse_unsafe_store(self._store)
        # The heartbeat comes first, so that whoever sees the record sees that its driver lives.
        self._write_heartbeat()
        previous = self._run.driver
        try:
            self._run.record(self._driver)
        except TakenOverError:
            self.release()
            raise
        self._store.delete(submission_key(self._driver.id))
        if previous:
            self._erase(previous)

    def check(self) -> None:
        """Raises if the driver has been asked to stop, or has lost the store."""
        if self.stop_requested:
            raise StopRequested
        if self._outage:
            raise self._outage

    def release(self) -> None:
        """Shows others that the driver has gone."""
        self._erase(self._driver)

    def _erase(self, driver: DriverStarted) -> None:
        self._store.delete(heartbeat_key(driver))
        self._store.delete(stop_key(driver))

    def _write_heartbeat(self) -> None:
        self._written, self._progress.changed = time.monotonic(), False
        self._store.write(heartbeat_key(self._driver), msgspec.json.encode(self._progress.heartbeat()))

    def keep_renewing(self, leaving: threading.Event) -> None:
        """Writes the progress as the heartbeat, and looks for `aro stop`, until `leaving` is set."""
        while not leaving.wait(_POLL_SECONDS):
            try:
                self.stop_requested |= self._store.read_optional(stop_key(self._driver)) is not None
                self._answered = time.monotonic()
                if self._progress.changed or self._answered - self._written >= INTERVAL_SECONDS:
                    self._write_heartbeat()
            except StoreError as error:
                if not self.store_answers:  # A brief failure is left to the next turn.
                    self._outage = error
                    self._store.stop_waiting()  # Or the journal would sit out the same retries again.
