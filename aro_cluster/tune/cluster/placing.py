"""Runs tasks and actors on chosen nodes of a cluster."""

from collections.abc import Collection
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from aro_datasets.redaction import redacted

_NODE_ID = "ray.io/node-id"


def among(nodes: Collection[str]) -> dict[str, str]:
    """The label selector for these nodes."""
    return {_NODE_ID: f"in({','.join(sorted(nodes))})"}


def apart_from(nodes: Collection[str]) -> dict[str, str]:
    """The label selector for all other nodes, including those that the autoscaler has yet to start."""
    return {_NODE_ID: f"!{among(nodes)[_NODE_ID]}"} if nodes else {}


def on_node(target: Any, node: str, **options: Any) -> Any:
    """Makes a function or class a Ray task or actor on that node. It reserves no CPU, and is not retried."""
    if not isinstance(target, type):
        options["max_retries"] = 0
    return ray.remote(num_cpus=0, label_selector={_NODE_ID: node}, **options)(target)


def ready(futures: Collection[Any]) -> set[Any]:
    """Picks the futures that `ray.get` would not wait for."""
    return set(ray.wait(list(futures), num_returns=len(futures), timeout=0)[0]) if futures else set()


def cause_of(error: RayError) -> str:
    """Why a task failed, on one line and without a traceback."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    return " ".join(redacted(f"{type(cause).__name__}: {cause}").split())[:400]
