"""The function that Tune runs for each trial."""

from functools import cache
from typing import Any

import msgspec
from ray import tune

from aro_cluster.objectives import Assignment, Objective
from aro_cluster.run.records import TrialEnded
from aro_cluster.run.trial import run_trial
from aro_cluster.tune.gpu_hosts import GpuHosts
from aro_datasets.errors import StoreError
from aro_datasets.store import open_store

_warm_store = cache(open_store)


def trainable(config: dict[str, Any], objective: Objective, run_location: str, hosts: GpuHosts | None) -> None:
    assignment = msgspec.json.decode(config["assignment"], type=Assignment)
    try:
        for event in (
            hosts.run(assignment) if hosts else run_trial(objective, assignment, _warm_store(run_location))
        ):
            kind = "ended" if isinstance(event, TrialEnded) else "progress"
            tune.report({kind: msgspec.json.encode(event).decode()})
    except StoreError as error:
        tune.report({"unreachable": str(error)})
        raise
    if not hosts and isinstance(event, TrialEnded) and event.status == "failed":
        raise RuntimeError(event.cause)  # This makes Tune discard the worker, whose state is in doubt.
