"""Takes a run over, and leaves it in order."""

import socket
import threading
import time
import uuid
from contextlib import nullcontext, suppress
from typing import Self

import msgspec
import psutil

from aro_cluster.driver.capped_scores import refuse_capped_scores
from aro_cluster.driver.coordinator import Coordinator
from aro_cluster.driver.lease import Lease, StopRequested, refuse_second_driver
from aro_cluster.driver.publisher import Publisher
from aro_cluster.run.heartbeat import Progress
from aro_cluster.run.journal import TakenOverError
from aro_cluster.run.log import Ending, Log, ending_key
from aro_cluster.run.records import DriverStarted, Shards
from aro_cluster.run.replay import Run
from aro_cluster.run.submissions import read_submission
from aro_cluster.run.unfinished import save_progress
from aro_datasets.errors import AroError, StoreError
from aro_datasets.redaction import redacted

_LEAVING_SECONDS = 2


class Driver:
    """The parts with which this process runs a search. The run is its own inside a `with` block.

    The options replace the run's own limits and settings. Making a driver checks them, and writes nothing.
    """

    def __init__(
        self,
        run: Run,
        *,
        budget: int | None = None,
        time_limit: float | None = None,
        began: float | None = None,
        slots: int | None = None,
        shards: Shards | None = None,
        code: str | None = None,
        address: str | None = None,
        graphs: bool | None = None,
        force: bool = False,
        driver_id: str | None = None,
    ) -> None:
        if not force:
            refuse_second_driver(run)
        if budget and budget < run.budget:
            raise AroError(f"The run's budget is already {run.budget}. --budget is the new total.")
        if time_limit and time_limit != run.time_limit and time_limit <= run.seconds_used():
            raise AroError(f"The run has already taken {run.seconds_used():.0f} s. --time is the new total.")
        if not run.over or (budget or run.budget, time_limit or run.time_limit) != (run.budget, run.time_limit):
            refuse_capped_scores(run, shards or run.shards)
        process = psutil.Process()
        self.run, self.force = run, force
        self.record = DriverStarted(
            id=driver_id or uuid.uuid4().hex,
            host=socket.gethostname(),
            pid=process.pid,
            process_start=process.create_time(),
            budget=budget or run.budget,
            slots=slots or (run.driver or run.spec).slots,
            moved_shards=shards if shards != run.shards else None,
            time=began or time.time(),
            time_limit=time_limit or run.time_limit,
            mended_code=code if code != run.code else None,
            address=address,
            graphs=graphs,
        )
        self.log, self.progress = Log(), Progress(self.record.slots or 1)
        self.lease = Lease(run, self.record, self.progress)
        self.coordinator = Coordinator(run, self.log, self.progress)
        self._publisher = Publisher(run, self.record, self.log)
        self._leaving = threading.Event()
        loops = self.lease.keep_renewing, self._publisher.keep_writing
        self._threads = [threading.Thread(target=loop, args=[self._leaving], daemon=True) for loop in loops]

    @classmethod
    def as_submitted(cls, location: str, driver_id: str) -> Self:
        run = Run.open(location)
        if not (submission := read_submission(run.store, driver_id)):
            raise AroError("The search was stopped before its job began.")
        asked = submission.driver
        return cls(
            run,
            budget=asked.budget,
            time_limit=asked.time_limit,
            slots=asked.slots,
            shards=asked.moved_shards,
            code=asked.mended_code,
            address=asked.address,
            graphs=asked.graphs,
            force=submission.force,
            driver_id=asked.id,
        )

    def __enter__(self) -> Self:
        self.lease.take()
        if not self.run.ended:  # Readers find the tables from the start. Large ones must not delay a resume.
            self._publisher.write_results()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            self.run.store.stop_waiting()
        self._leaving.set()
        # After an error, a store that is down must neither hold up the exit nor hide the cause.
        for thread in self._threads:
            thread.join(_LEAVING_SECONDS if error else None)
        if self.lease.store_answers or not any(thread.is_alive() for thread in self._threads):
            with suppress(StoreError) if error else nullcontext():
                if error:
                    self._write_ending(error)
                self._publisher.write_log()
                if not isinstance(error, TakenOverError):
                    save_progress(self.run, self.progress.heartbeat())
                    self._publisher.write_results()
                    if not error:
                        self._publisher.write_best()
            with suppress(StoreError):
                self.lease.release()

    def ending_message(self, error: BaseException) -> str:
        """Tells the user why the driver left the run unfinished."""
        if isinstance(error, KeyboardInterrupt):
            how = "Stopped" if isinstance(error, StopRequested) else "Interrupted"
            return f"{how}. Go on with: {self.run.resume_command()}"
        return f"Error: {_cause(error)}"

    def _write_ending(self, error: BaseException) -> None:
        """Stores how the driver ended, and then logs it, so that a reader of that line finds the record."""
        size = len(self.log.to_bytes())
        if isinstance(error, KeyboardInterrupt):
            ending = Ending("stopped" if isinstance(error, StopRequested) else "interrupted", "", size)
        else:
            ending = Ending("failed", redacted(_cause(error)).encode(errors="replace").decode(), size)
        self.run.store.write(ending_key(self.record.id), msgspec.json.encode(ending))
        self.log.add(self.ending_message(error))


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, AroError) else repr(error)
