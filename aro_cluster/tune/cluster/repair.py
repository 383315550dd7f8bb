"""Mending a damaged shard or weights file from a node whose cache has a sound copy."""

from collections.abc import Iterable
from contextlib import suppress

import ray
from ray.exceptions import RayError

from aro_cluster.tune.cluster.placing import on_node
from aro_datasets.storage.cache import restore
from aro_datasets.storage.store import worker_store

_SECONDS_FOR_A_NODE = 120


def repair(location: str, key: str, nodes: Iterable[str]) -> bool:
    for node in nodes:
        with suppress(RayError):
            if ray.get(on_node(_restore, node).remote(location, key), timeout=_SECONDS_FOR_A_NODE):
                return True
    return False


def _restore(location: str, key: str) -> bool:
    return restore(worker_store(location), key)
