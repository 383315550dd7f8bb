"""The function that Tune runs for each trial."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import msgspec
from ray import tune

from aro_cluster.objectives import Assignment, Objective
from aro_cluster.run.records import TrialEnded
from aro_cluster.run.trial import Event, run_trial
from aro_cluster.tune.gpu_hosts import GpuHosts
from aro_datasets.errors import StoreError
from aro_datasets.store import open_store

_warm_store = cache(open_store)
_trial_thread = cache(partial(ThreadPoolExecutor, 1, "aro-trial"))


def trainable(config: dict[str, Any], objective: Objective, run_location: str, hosts: GpuHosts | None) -> None:
    assignment = msgspec.json.decode(config["assignment"], type=Assignment)
    try:
        for event in hosts.run(assignment) if hosts else _run_here(objective, assignment, run_location):
            kind = "ended" if isinstance(event, TrialEnded) else "progress"
            tune.report({kind: msgspec.json.encode(event).decode()})
    except StoreError as error:
        tune.report({"unreachable": str(error)})
        raise
    if not hosts and isinstance(event, TrialEnded) and event.status == "failed":
        raise RuntimeError(event.cause)  # This makes Tune discard the worker, whose state is in doubt.


def _run_here(objective: Objective, assignment: Assignment, run_location: str) -> Iterator[Event]:
    """Tune starts a thread for each trial, and each would fill another of malloc's arenas with its tensors."""
    events = run_trial(objective, assignment, _warm_store(run_location))
    while event := _trial_thread().submit(next, events, None).result():
        yield event
