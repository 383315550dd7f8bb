"""The function that Tune runs for each trial."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from typing import Any

import msgspec
import ray
from ray import tune

from aro_cluster.objectives import Assignment, Objective
from aro_cluster.run.records import TrialEnded
from aro_cluster.run.trial import Event, run_trial
from aro_cluster.tune.gpu_hosts import run_on_host
from aro_cluster.tune.messages import Began, as_result, fault_of
from aro_datasets.errors import StoreError, UnusableGpuError
from aro_datasets.store import worker_store

_trial_thread = cache(partial(ThreadPoolExecutor, 1, "aro-trial"))


def trainable(config: dict[str, Any], objective: Objective, run_location: str) -> None:
    assignment, hosts = msgspec.json.decode(config["assignment"], type=Assignment), config["hosts"]
    tune.report(as_result(Began(ray.get_runtime_context().get_node_id())))
    events = run_on_host(hosts, assignment) if hosts else _run_here(objective, assignment, run_location)
    try:
        # Tune stops a trial by raising SystemExit from `report`.
        with closing(events):
            for event in events:
                tune.report(as_result(event))
    except (StoreError, UnusableGpuError) as error:
        tune.report(as_result(fault_of(error)))
        return
    if not hosts and isinstance(event, TrialEnded) and event.status == "failed":
        raise RuntimeError(event.cause)  # This makes Tune discard the worker, whose state is in doubt.


def _run_here(objective: Objective, assignment: Assignment, run_location: str) -> Generator[Event, None, None]:
    """Tune starts a thread for each trial, and each would fill another of malloc's arenas with its tensors."""
    events = run_trial(objective, assignment, worker_store(run_location))
    try:
        while event := _trial_thread().submit(next, events, None).result():
            yield event
    finally:
        _trial_thread().submit(events.close).result()
