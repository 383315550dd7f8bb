"""Mending a damaged shard or weights file from a node whose cache has a sound copy."""

from contextlib import suppress

import ray
from ray.exceptions import RayError

from aro_datasets.cache import restore
from aro_datasets.store import worker_store

_SECONDS_FOR_A_NODE = 120


def repair(location: str, key: str) -> bool:
    for node in ray.nodes():
        if node["Alive"]:
            task = ray.remote(num_cpus=0, max_retries=0, label_selector={"ray.io/node-id": node["NodeID"]})(
                _restore
            )
            with suppress(RayError):
                if ray.get(task.remote(location, key), timeout=_SECONDS_FOR_A_NODE):
                    return True
    return False


def _restore(location: str, key: str) -> bool:
    return restore(worker_store(location), key)
