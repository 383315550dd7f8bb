"""The function that a worker runs for each trial, and the messages that it sends the driver."""

import os
from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from functools import cache, partial
from typing import Any, get_args

import msgspec
import ray
from ray import tune

from aro_cluster.driver.trial import Event, Notice, run_trial
from aro_cluster.run.records import TrialEnded
from aro_cluster.trainers import Assignment, RunTrainer
from aro_cluster.trainers.workspace import workspace
from aro_cluster.tune.cluster.faults import Damaged, NodeFault, fault_of
from aro_cluster.tune.gpu_hosts import run_on_host
from aro_datasets.errors import StoreError, UnusableGpuError
from aro_datasets.storage.store import worker_store

_OUTPUT_SECONDS = 2
_TIDY_STOP = {"RAY_CHDIR_TO_TRIAL_DIR": "0", "TUNE_FUNCTION_THREAD_TIMEOUT_S": "30"}
"""Tune would move a stopped function to the next trial's folder, and give it 2 s to end and store its files."""

_trial_thread = cache(partial(ThreadPoolExecutor, 1, "aro-trial"))


class Began(msgspec.Struct, frozen=True):
    """A worker on this node has taken the trial up."""

    node: str


Message = Event | Began | NodeFault | Damaged
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in get_args(Message)}


def _report(message: Message) -> None:
    tune.report({"kind": type(message).__name__, "message": msgspec.json.encode(message).decode()})


def message_in(result: Mapping[str, Any]) -> Message:
    return msgspec.json.decode(result["message"], type=_KINDS[result["kind"]])


def trainable(config: dict[str, Any], trainer: RunTrainer, run_location: str) -> None:
    """Trains one trial, here or in its GPU's host, and reports each event."""
    assignment, hosts = msgspec.json.decode(config["assignment"], type=Assignment), config["hosts"]
    _report(Began(ray.get_runtime_context().get_node_id()))
    events = run_on_host(hosts, assignment) if hosts else _run_here(trainer, assignment, run_location)
    try:
        # Tune stops a trial by raising SystemExit from `report`.
        with closing(events):
            for event in events:
                _report(event)
    except (StoreError, UnusableGpuError) as error:
        _report(fault_of(error))
        return
    if not hosts and isinstance(event, TrialEnded) and event.status == "failed":
        raise RuntimeError(event.cause)  # This makes Tune discard the worker, which the failure may have damaged.


def _run_here(trainer: RunTrainer, assignment: Assignment, run_location: str) -> Generator[Event, None, None]:
    store = worker_store(run_location)
    steps = _on_trial_thread(run_trial(trainer, assignment, store))
    if not trainer.needs_workspace:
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
    """Runs the trial on the process's one trial thread. Yields its events, and None now and then between them.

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
