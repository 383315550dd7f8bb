"""Drives a run to its end, in this process or as a job on a cluster."""

import shlex
from typing import TYPE_CHECKING

import msgspec

from aro_cluster.display.output import note
from aro_cluster.display.plan import choice_lines
from aro_cluster.display.progress import live_progress
from aro_cluster.driver.creation import refuse_missing_extra
from aro_cluster.driver.driver import Driver
from aro_cluster.driver.lease import StopRequested
from aro_cluster.run.heartbeat import live_heartbeat
from aro_cluster.run.log import LogReader
from aro_cluster.run.replay import DATA_FOLDER, Run
from aro_cluster.run.submissions import Submission, submission_key
from aro_cluster.trainers.kinds import trainer_of
from aro_datasets.errors import AroError, StoreError

if TYPE_CHECKING:
    from aro_cluster.tune.cluster.jobs_client import JobsClient
    from aro_cluster.tune.cluster.preflight import Needs


def run_here(driver: Driver, address: str | None, needs: "Needs | None" = None) -> None:
    """Drives the run from this process, on a private Ray or on the cluster at `address`."""
    run = driver.run
    try:
        with driver, live_progress(run, driver.log, driver.progress) as refresh:
            if not run.over:
                from aro_cluster.tune.tuner import run_tuner

                refuse_missing_extra(run.strategy)
                trainer = trainer_of(run)
                what = f"{len(run.search.space)} hyperparameters of {trainer.description}"
                what = "the network, size, length and hyperparameters" if run.levers else what
                driver.log.add(f"{'Resuming' if run.started else 'Searching'}: {what}, by {run.strategy}.")
                for line in choice_lines(run.levers) if run.levers else ():
                    driver.log.add(line)
                refresh()
                needs = needs or (_needs(driver) if address else None)
                if needs is None:  # A package may have changed since the run began, and every trial would fail.
                    trainer.check_installed()
                run_tuner(driver, trainer, address, refresh, needs)
    except KeyboardInterrupt as interruption:
        note(driver.ending_message(interruption))
        raise
    except StoreError as error:
        raise StoreError(f"{error}\nNo finished trial is lost. Go on with: {run.resume_command()}") from error


def submit(driver: Driver, client: "JobsClient", detach: bool) -> None:
    """Has a job drive the run, and follows its log to the end, or with `detach` until the nodes are checked."""
    store, record = driver.run.store, driver.record
    store.write(submission_key(record.id), msgspec.json.encode(Submission(record, driver.force)))
    place = shlex.quote(store.location)
    goes_on = f"The search goes on. Follow it with `aro logs --follow {place}`, or end it with `aro stop {place}`."
    try:
        job = client.submit(record.id, _needs(driver))
    except BaseException:
        store.delete(submission_key(record.id))
        raise
    note(f"Submitted job {job} to {client.url}.")
    elsewhere = msgspec.structs.replace(record, host="")  # Our process id says nothing about the job's.

    def is_checked() -> bool:
        heartbeat = live_heartbeat(store, elsewhere)
        return bool(heartbeat and heartbeat.checked)

    log = LogReader(store, record.id)
    try:
        log.follow(note, lambda: client.has_ended(job) or (detach and is_checked()))
        ended = client.has_ended(job)
    except KeyboardInterrupt:
        note(goes_on)
        raise
    except AroError as error:
        raise AroError(f"{error}\nIf the cluster is up: {goes_on}") from error
    if not ended:
        note(goes_on)
        return
    store.delete(submission_key(record.id))
    if not (run := Run.open(store.location)).over:
        if log.ending and log.ending.how != "failed":
            raise StopRequested if log.ending.how == "stopped" else KeyboardInterrupt
        cause = log.ending.cause if log.ending else client.failure(job)
        raise AroError(f"{cause}\nGo on with: {run.resume_command(client.url)}")


def _needs(driver: Driver) -> "Needs":
    """Lists the storage and packages that a cluster's nodes must have for this run."""
    from aro_cluster.tune.cluster.preflight import Needs, requirements

    run = driver.run
    shards = (driver.record.moved_shards or run.shards).location or run.store.locate(DATA_FOLDER)
    extras = [run.strategy, *trainer_of(run).extras]
    return Needs(run.store.location, shards, requirements(extras))
