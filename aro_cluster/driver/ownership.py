"""Taking a run over, and leaving it in order."""

import socket
import time
import uuid
from contextlib import nullcontext, suppress
from typing import Self

import msgspec
import psutil

from aro_cluster.driver.capped_scores import refuse_capped_scores
from aro_cluster.driver.publisher import Publisher
from aro_cluster.run.heartbeat import (
    FRESH_SECONDS,
    Heartbeat,
    TrialProgress,
    heartbeat_key,
    live_heartbeat,
    stop_key,
)
from aro_cluster.run.journal import TakenOverError, refuse_unsafe_store
from aro_cluster.run.log import Ending, Log, ending_key
from aro_cluster.run.records import DriverStarted, Shards
from aro_cluster.run.state import Run
from aro_cluster.run.submissions import Submission, submission_key
from aro_cluster.run.unfinished import save_progress
from aro_datasets.errors import AroError, StoreError
from aro_datasets.redaction import redacted

_LEAVING_SECONDS = 2


class StopRequested(KeyboardInterrupt):
    """By `aro stop`."""


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, AroError) else repr(error)


def refuse_second_driver(run: Run) -> None:
    if run.driver and live_heartbeat(run.store, run.driver):
        raise AroError(
            f"{run.store.location} is being run by process {run.driver.pid} on {run.driver.host}. If that has "
            f"died, wait {FRESH_SECONDS} s for its heartbeat to lapse, or use `aro resume --force`."
        )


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
        self.driver = DriverStarted(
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
        self.slots, self.checked = self.driver.slots or 1, False
        self.running: dict[int, TrialProgress] = {}
        self.log = Log()
        self.publisher = Publisher(run, self.driver, self.log, self.heartbeat)

    @classmethod
    def as_submitted(cls, run: Run, submission: Submission) -> Self:
        wish = submission.driver
        return cls(
            run,
            budget=wish.budget,
            time_limit=wish.time_limit,
            slots=wish.slots,
            shards=wish.moved_shards,
            code=wish.mended_code,
            address=wish.address,
            graphs=wish.graphs,
            force=submission.force,
            driver_id=wish.id,
        )

    def __enter__(self) -> Self:
        refuse_unsafe_store(self.run.store)
        # The heartbeat comes first, so that whoever sees the claim sees that its owner lives.
        self.publisher.write_heartbeat()
        previous = self.run.driver
        try:
            self.run.record(self.driver)
        except TakenOverError:
            self._erase(self.driver)
            raise
        self.run.store.delete(submission_key(self.driver.id))
        if previous:
            self._erase(previous)
        if not self.run.ended:  # Readers find the tables from the start. Large ones must not delay a resume.
            self.publisher.write_results()
        self.publisher.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            self.run.store.stop_waiting()
        # After an error, a store that is down must neither hold up the exit nor hide the cause.
        if self.publisher.leave(_LEAVING_SECONDS if error else None) or self.publisher.store_answers:
            with suppress(StoreError) if error else nullcontext():
                if error:
                    self._write_ending(error)
                self.publisher.write_log()
                if not isinstance(error, TakenOverError):
                    save_progress(self.run, self.heartbeat())
                    self.publisher.write_results()
            with suppress(StoreError):
                self._erase(self.driver)

    def last_words(self, error: BaseException) -> str:
        if isinstance(error, KeyboardInterrupt):
            how = "Stopped" if isinstance(error, StopRequested) else "Interrupted"
            return f"{how}. Go on with: {self.run.resume_command()}"
        return f"Error: {_cause(error)}"

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(time.time(), self.slots, list(self.running.values()), self.checked)

    def publish_soon(self) -> None:
        self.publisher.changed = True

    def check_stop(self) -> None:
        if self.publisher.stop_requested:
            raise StopRequested
        if self.publisher.outage:
            raise self.publisher.outage

    def _write_ending(self, error: BaseException) -> None:
        """Before the log has the last words, so that whoever reads those can know what they are."""
        size = len(self.log.to_bytes())
        if isinstance(error, KeyboardInterrupt):
            ending = Ending("stopped" if isinstance(error, StopRequested) else "interrupted", "", size)
        else:
            ending = Ending("failed", redacted(_cause(error)).encode(errors="replace").decode(), size)
        self.run.store.write(ending_key(self.driver.id), msgspec.json.encode(ending))
        self.log.add(self.last_words(error))

    def _erase(self, driver: DriverStarted) -> None:
        self.run.store.delete(heartbeat_key(driver))
        self.run.store.delete(stop_key(driver))
