"""The function that Tune runs for each trial."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from typing import Any

import msgspec
from ray import tune

from aro_cluster.objectives import Assignment, Objective
from aro_cluster.run.heartbeat import TrialProgress
from aro_cluster.run.records import TrialEnded
from aro_cluster.run.trial import AtCheckpoint, Event, run_trial
from aro_cluster.tune.gpu_hosts import GpuHosts
from aro_datasets.errors import StoreError
from aro_datasets.store import open_store

_KINDS = {TrialProgress: "progress", AtCheckpoint: "checkpoint", TrialEnded: "ended"}

_warm_store = cache(open_store)
_trial_thread = cache(partial(ThreadPoolExecutor, 1, "aro-trial"))


def trainable(config: dict[str, Any], objective: Objective, run_location: str, hosts: GpuHosts | None) -> None:
    assignment = msgspec.json.decode(config["assignment"], type=Assignment)
    try:
        # Tune stops a trial by raising SystemExit from `report`.
        with closing(hosts.run(assignment) if hosts else _run_here(objective, assignment, run_location)) as events:
            for event in events:
                content = event.if_stopped if isinstance(event, AtCheckpoint) else event
                tune.report({_KINDS[type(event)]: msgspec.json.encode(content).decode()})
    except StoreError as error:
        tune.report({"unreachable": str(error)})
        raise
    if not hosts and isinstance(event, TrialEnded) and event.status == "failed":
        raise RuntimeError(event.cause)  # This makes Tune discard the worker, whose state is in doubt.


def _run_here(objective: Objective, assignment: Assignment, run_location: str) -> Generator[Event, None, None]:
    """Tune starts a thread for each trial, and each would fill another of malloc's arenas with its tensors."""
    events = run_trial(objective, assignment, _warm_store(run_location))
    try:
        while event := _trial_thread().submit(next, events, None).result():
            yield event
    finally:
        _trial_thread().submit(events.close).result()
