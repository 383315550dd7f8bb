"""Driving a run to its end, in this process or as a job on a cluster."""

import shlex
from typing import TYPE_CHECKING

import msgspec

from aro_cluster.display.output import note
from aro_cluster.display.progress import live_progress
from aro_cluster.driver.creation import refuse_missing_extra
from aro_cluster.driver.ownership import Ownership, StopRequested
from aro_cluster.run.heartbeat import live_heartbeat
from aro_cluster.run.log import LogReader
from aro_cluster.run.state import DATA_FOLDER, Run
from aro_cluster.run.submissions import Submission, read_submission, submission_key
from aro_cluster.trainers.kinds import objective_of
from aro_datasets.errors import AroError, StoreError

if TYPE_CHECKING:
    from aro_cluster.tune.cluster.jobs_client import Jobs
    from aro_cluster.tune.cluster.preflight import Needs


def run_here(ownership: Ownership, address: str | None, needs: "Needs | None" = None) -> None:
    run = ownership.run
    try:
        with ownership, live_progress(ownership) as refresh:
            if not run.over:
                from aro_cluster.tune.driver import drive

                refuse_missing_extra(run.strategy)
                objective = objective_of(run)
                ownership.log.add(
                    f"{'Resuming' if run.started else 'Searching'}: {len(run.search.space)} hyperparameters of "
                    f"{objective.description}, by {run.strategy}."
                )
                refresh()
                needs = needs or (_needs(ownership) if address else None)
                if needs is None:  # A package may have changed since the run began, and every trial would fail.
                    objective.check_installed()
                drive(ownership, objective, address, refresh, needs)
    except KeyboardInterrupt as interruption:
        note(ownership.last_words(interruption))
        raise
    except StoreError as error:
        raise StoreError(f"{error}\nNo finished trial is lost. Go on with: {run.resume_command()}") from error


def submitted_ownership(location: str, driver_id: str) -> Ownership:
    run = Run.open(location)
    if not (submission := read_submission(run.store, driver_id)):
        raise AroError("The search was stopped before its job began.")
    return Ownership.as_submitted(run, submission)


def submit(ownership: Ownership, jobs: "Jobs", detach: bool) -> None:
    """Returns when the search has ended, or with `detach` when the cluster has passed its checks."""
    store, driver = ownership.run.store, ownership.driver
    store.write(submission_key(driver.id), msgspec.json.encode(Submission(driver, ownership.force)))
    place = shlex.quote(store.location)
    goes_on = f"The search goes on. Follow it with `aro logs --follow {place}`, or end it with `aro stop {place}`."
    try:
        job = jobs.submit(driver.id, _needs(ownership))
    except BaseException:
        store.delete(submission_key(driver.id))
        raise
    note(f"Submitted job {job} to {jobs.url}.")
    elsewhere = msgspec.structs.replace(driver, host="")

    def is_checked() -> bool:
        heartbeat = live_heartbeat(store, elsewhere)
        return bool(heartbeat and heartbeat.checked)

    log = LogReader(store, driver.id)
    try:
        log.follow(note, lambda: jobs.has_ended(job) or (detach and is_checked()))
        ended = jobs.has_ended(job)
    except KeyboardInterrupt:
        note(goes_on)
        raise
    except AroError as error:
        raise AroError(f"{error}\nIf the cluster is up: {goes_on}") from error
    if not ended:
        note(goes_on)
        return
    store.delete(submission_key(driver.id))
    if not (run := Run.open(store.location)).over:
        if log.ending and log.ending.how != "failed":
            raise StopRequested if log.ending.how == "stopped" else KeyboardInterrupt
        cause = log.ending.cause if log.ending else jobs.failure(job)
        raise AroError(f"{cause}\nGo on with: {run.resume_command(jobs.url)}")


def _needs(ownership: Ownership) -> "Needs":
    from aro_cluster.tune.cluster.preflight import Needs, requirements

    run = ownership.run
    shards = (ownership.driver.moved_shards or run.shards).location or run.store.locate(DATA_FOLDER)
    extras = [run.strategy, *objective_of(run).extras]
    return Needs(run.store.location, shards, requirements(extras))
