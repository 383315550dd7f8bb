"""Taking a run over, and keeping its heartbeat and tables current meanwhile."""

import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import Self

import msgspec
import psutil

from aro_cluster.run.heartbeat import (
    FRESH_SECONDS,
    INTERVAL_SECONDS,
    Heartbeat,
    TrialProgress,
    heartbeat_key,
    live_heartbeat,
)
from aro_cluster.run.journal import TakenOverError
from aro_cluster.run.records import DriverStarted, Shards
from aro_cluster.run.state import Run
from aro_cluster.run.tables import write_tables
from aro_datasets.errors import AroError, StoreError


class Ownership:
    def __init__(
        self,
        run: Run,
        *,
        budget: int | None = None,
        time_limit: float | None = None,
        began: float | None = None,
        slots: int | None = None,
        shards: Shards | None = None,
        force: bool = False,
    ) -> None:
        if run.driver and not force and live_heartbeat(run.store, run.driver):
            raise AroError(
                f"{run.store.location} is being run by process {run.driver.pid} on {run.driver.host}. If that has "
                f"died, wait {FRESH_SECONDS} s for its heartbeat to lapse, or use `aro resume --force`."
            )
        if budget and budget < run.budget:
            raise AroError(f"The run's budget is already {run.budget}. --budget is the new total.")
        if time_limit and time_limit != run.time_limit and time_limit <= run.seconds_used():
            raise AroError(f"The run has already taken {run.seconds_used():.0f} s. --time is the new total.")
        process = psutil.Process()
        self.run = run
        self.driver = DriverStarted(
            id=uuid.uuid4().hex,
            host=socket.gethostname(),
            pid=process.pid,
            process_start=process.create_time(),
            budget=budget or run.budget,
            slots=slots or (run.driver or run.spec).slots,
            moved_shards=shards if shards != run.shards else None,
            time=began or time.time(),
            time_limit=time_limit or run.time_limit,
        )
        self.slots = self.driver.slots or 1
        self.running: dict[int, TrialProgress] = {}
        self._tabled = -1
        self._leaving = False
        self._changed = threading.Event()
        self._publisher = threading.Thread(target=self._keep_publishing, daemon=True)

    def __enter__(self) -> Self:
        # The heartbeat comes first, so that whoever sees the claim sees that its owner lives.
        self._write_heartbeat()
        previous = self.run.driver
        self.run.record(self.driver)
        if previous:
            self.run.store.delete(heartbeat_key(previous))
        self._write_tables()
        self._publisher.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leaving = True
        self._changed.set()
        self._publisher.join()
        if isinstance(error, StoreError):
            return  # More writes would only hide the cause.
        if not isinstance(error, TakenOverError):
            self._write_tables()
        self.run.store.delete(heartbeat_key(self.driver))

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(time.time(), self.slots, list(self.running.values()))

    def publish_soon(self) -> None:
        self._changed.set()

    def _keep_publishing(self) -> None:
        while not self._leaving:
            self._changed.wait(INTERVAL_SECONDS)
            self._changed.clear()
            began = time.monotonic()
            with suppress(StoreError):  # The next beat tries again; a lasting outage stops the journal too.
                self._write_heartbeat()
                self._write_tables()
            # Large tables must not take the driver's time from its trials.
            time.sleep(min(4 * (time.monotonic() - began), INTERVAL_SECONDS))

    def _write_heartbeat(self) -> None:
        self.run.store.write(heartbeat_key(self.driver), msgspec.json.encode(self.heartbeat()))

    def _write_tables(self) -> None:
        ended = len(self.run.ended)
        if ended != self._tabled:
            write_tables(self.run)
            self._tabled = ended
