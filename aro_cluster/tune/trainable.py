"""The function that Tune runs for each trial."""

import os
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from functools import cache, partial
from typing import Any

import msgspec
import ray
from ray import tune

from aro_cluster.driver.trial import Event, Notice, run_trial
from aro_cluster.run.records import TrialEnded
from aro_cluster.trainers import Assignment, Objective
from aro_cluster.trainers.workspace import workspace
from aro_cluster.tune.gpu_hosts import run_on_host
from aro_cluster.tune.messages import Began, as_result, fault_of
from aro_datasets.errors import StoreError, UnusableGpuError
from aro_datasets.storage.store import worker_store

_OUTPUT_SECONDS = 2
_TIDY_STOP = {"RAY_CHDIR_TO_TRIAL_DIR": "0", "TUNE_FUNCTION_THREAD_TIMEOUT_S": "30"}
"""Tune would move a stopped function to the next trial's folder, and give it 2 s to end and store its files."""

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
    store = worker_store(run_location)
    steps = _on_trial_thread(run_trial(objective, assignment, store))
    if not objective.needs_workspace:
        with closing(steps):
            yield from filter(None, steps)
        return
    os.environ.update(_TIDY_STOP)
    with workspace(assignment.trial, store) as space, closing(steps):
        for event in steps:
            if lines := space.finish() if isinstance(event, TrialEnded) else space.printed():
                yield Notice("\n".join(lines))
            if event:
                yield event


def _on_trial_thread(events: Generator[Event, None, None]) -> Generator[Event | None, None, None]:
    """Yields the events, and None now and then while it waits for one.

    Tune starts a thread for each trial, and each would fill another of malloc's arenas with its tensors.
    """
    try:
        while True:
            step = _trial_thread().submit(next, events, None)
            while not wait([step], _OUTPUT_SECONDS).done:
                yield None
            if not (event := step.result()):
                return
            yield event
    finally:
        _trial_thread().submit(events.close).result()
