"""The driver's thread that keeps what is derived from a run current, and listens for `aro stop`."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from aro_cluster.results.conclusion import weights_to_keep
from aro_cluster.results.tables import Tables
from aro_cluster.run.checkpoints import prune
from aro_cluster.run.heartbeat import INTERVAL_SECONDS, Heartbeat, heartbeat_key, stop_key
from aro_cluster.run.log import Log, new_log_key
from aro_cluster.run.records import DriverStarted
from aro_cluster.run.state import Run
from aro_datasets.errors import StoreError

_POLL_SECONDS = 0.5
_WORK_PER_PUBLISHING = 10
"""Large tables must not take the driver's time from its trials."""
_SLOWEST_ANSWER_SECONDS = 3


class Publisher:
    def __init__(self, run: Run, driver: DriverStarted, log: Log, heartbeat: Callable[[], Heartbeat]) -> None:
        self._run, self._driver, self._log, self._heartbeat = run, driver, log, heartbeat
        self._tables: Tables | None = None
        self._tabled, self._logged, self._log_key = -1, 0, ""
        self._beaten = self._asked = -math.inf
        self._leaving, self._writing_results = threading.Event(), threading.Lock()
        self._threads = [
            threading.Thread(target=loop, daemon=True) for loop in (self._keep_beating, self._keep_deriving)
        ]
        self.changed = self.stop_requested = False
        self.outage: StoreError | None = None

    @property
    def store_answers(self) -> bool:
        return time.monotonic() - self._asked < _SLOWEST_ANSWER_SECONDS

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def leave(self, seconds: float | None) -> bool:
        """Whether its threads ended in time."""
        self._leaving.set()
        for thread in self._threads:
            thread.join(seconds)
        return not any(thread.is_alive() for thread in self._threads)

    def write_heartbeat(self) -> None:
        self._beaten, self.changed = time.monotonic(), False
        self._run.store.write(heartbeat_key(self._driver), msgspec.json.encode(self._heartbeat()))

    def write_log(self) -> None:
        if (lines := len(self._log.lines)) != self._logged:
            self._log_key = self._log_key or new_log_key(self._run.store, self._driver)
            self._run.store.write(self._log_key, self._log.to_bytes())
            self._logged = lines

    def write_results(self) -> None:
        run = self._run
        with self._writing_results:
            if len(run.ended) == self._tabled:
                return
            with run.lock:
                ended, kept = set(run.ended), weights_to_keep(run)
            self._tables = self._tables or Tables(run)
            self._tables.write()
            prune(run.store, ended, kept)
            self._tabled = len(ended)

    def _keep_beating(self) -> None:
        while not self._leaving.wait(_POLL_SECONDS):
            try:
                self.stop_requested |= self._run.store.read_optional(stop_key(self._driver)) is not None
                self._asked = time.monotonic()
                if self.changed or self._asked - self._beaten >= INTERVAL_SECONDS:
                    self.write_heartbeat()
            except StoreError as error:
                # Otherwise the next beat tries again. Workers and the journal must not each wait their own turn.
                if not self.store_answers:
                    self.outage = error
                    self._run.store.stop_waiting()

    def _keep_deriving(self) -> None:
        pause = 0.0
        while not self._leaving.wait(pause):
            began = time.thread_time()
            with suppress(StoreError):
                self.write_log()
                self.write_results()
            pause = max(_WORK_PER_PUBLISHING * (time.thread_time() - began), _POLL_SECONDS / 5)
