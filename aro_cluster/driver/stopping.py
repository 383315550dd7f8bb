"""Stops a run from any machine that can reach it."""

import time

from aro_cluster.run.heartbeat import heartbeat_key, live_heartbeat, stop_key
from aro_cluster.run.replay import Run
from aro_cluster.run.submissions import submission_key, waiting_submissions
from aro_datasets.errors import AroError

_LONGEST_WAIT_SECONDS = 60


def stop(run: Run) -> bool:
    """Stops the run's driver and waiting jobs, and waits for them. Returns False if there were none."""
    store, submissions = run.store, waiting_submissions(run.store)
    drivers = [each.driver for each in submissions]
    if run.driver and live_heartbeat(store, run.driver):
        drivers.append(run.driver)
    elif run.driver and store.read_optional(heartbeat_key(run.driver)):
        store.write(stop_key(run.driver), b"")  # It may only be cut off or asleep, and must not go on after that.
    for driver in drivers:
        store.write(stop_key(driver), b"")  # A job may have read its submission already.
        store.delete(submission_key(driver.id))
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while any(live_heartbeat(store, driver) for driver in drivers):
        if time.monotonic() > deadline:
            raise AroError(f"The driver has been asked to stop, and has not within {_LONGEST_WAIT_SECONDS} s.")
        time.sleep(0.2)
    return bool(drivers)
