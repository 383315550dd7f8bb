"""Keeps a run's stored log and tables up to date, and deletes the checkpoints and weights that it can spare."""

import threading
import time
from contextlib import suppress

from aro_cluster.results.best import copy_best
from aro_cluster.results.conclusion import weights_to_keep
from aro_cluster.results.tables import Tables
from aro_cluster.run.checkpoints import prune
from aro_cluster.run.log import Log, new_log_key
from aro_cluster.run.records import DriverStarted
from aro_cluster.run.replay import Run
from aro_datasets.errors import StoreError

_LEAST_PAUSE_SECONDS = 0.1
_PAUSE_PER_WORK = 10
"""Large tables must not take the driver's time from its trials."""


class Publisher:
    """Writes whatever has changed, on request and from the thread that runs `keep_writing`."""

    def __init__(self, run: Run, driver: DriverStarted, log: Log) -> None:
        self._run, self._driver, self._log = run, driver, log
        self._tables: Tables | None = None
        self._trials_written, self._lines_written, self._log_key = -1, 0, ""
        self._verdicts_written = 0
        self._best_written: int | None = None
        self._writing_results = threading.Lock()

    def write_log(self) -> None:
        if (lines := len(self._log.lines)) != self._lines_written:
            self._log_key = self._log_key or new_log_key(self._run.store, self._driver)
            self._run.store.write(self._log_key, self._log.to_bytes())
            self._lines_written = lines

    def write_results(self) -> None:
        run = self._run
        with self._writing_results:
            if len(run.ended) == self._trials_written:
                return
            with run.lock:
                ended, kept = set(run.ended), weights_to_keep(run)
                verdicts = sum(proof.done for proof in run.course.proofs)
            self._tables = self._tables or Tables(run)
            self._tables.write()
            prune(run.store, ended, kept)
            if verdicts != self._verdicts_written:  # A later round may be stopped, or fail.
                self.write_best()
            self._trials_written, self._verdicts_written = len(ended), verdicts

    def write_best(self) -> None:
        copied, self._best_written = self._best_written, None  # After a failed write, either may be there.
        self._best_written = copy_best(self._run, copied)

    def keep_writing(self, leaving: threading.Event) -> None:
        pause = 0.0
        while not leaving.wait(pause):
            began = time.thread_time()
            with suppress(StoreError):
                self.write_log()
                self.write_results()
            pause = max(_PAUSE_PER_WORK * (time.thread_time() - began), _LEAST_PAUSE_SECONDS)
