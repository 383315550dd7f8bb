"""Records of the jobs that have been sent to a cluster, and have not yet taken the run over."""

import msgspec

from aro_cluster.run.records import DriverStarted
from aro_datasets.storage.store import Store

_FOLDER = "submissions"
_LAPSES_AFTER_SECONDS = 900
"""Ray gives up a job that has not started by then."""


class Submission(msgspec.Struct, frozen=True):
    """Tells a job how to drive the run. Deleting it withdraws the job."""

    driver: DriverStarted
    """The record that the submitting machine would have written as the driver."""
    force: bool


def submission_key(driver_id: str) -> str:
    return f"{_FOLDER}/{driver_id}.json"


def read_submission(store: Store, driver_id: str) -> Submission | None:
    data = store.read_optional(submission_key(driver_id))
    return msgspec.json.decode(data, type=Submission) if data else None


def waiting_submissions(store: Store) -> list[Submission]:
    found = (store.read_recent(f"{_FOLDER}/{name}", _LAPSES_AFTER_SECONDS) for name in store.names(_FOLDER))
    return [msgspec.json.decode(data, type=Submission) for data in found if data]
