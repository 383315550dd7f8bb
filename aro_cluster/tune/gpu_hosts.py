"""One actor for each GPU trains all of its trials, because processes would take turns on it.

Tune's own workers stay thin: each holds a share of a GPU, and relays what that GPU's host reports.
"""

import os
import threading
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from aro_cluster.objectives import Assignment, Objective
from aro_cluster.run.records import TrialEnded
from aro_cluster.run.trial import Event, run_trial
from aro_cluster.tune.resources import MOST_PER_GPU
from aro_datasets.store import open_store

Actor = Any
Gpu = tuple[str, tuple[tuple[str, str], ...]]
"""A node, and the environment variables with which Ray assigned one of its GPUs."""


class _Host:
    def __init__(self, gpu: Gpu, objective: Objective, run_location: str) -> None:
        os.environ.update(gpu[1])
        self._objective, self._store = objective, open_store(run_location)
        self._running: dict[int, tuple[threading.Lock, Generator[Event, None, None]]] = {}

    def trials_at_once(self, assignment: Assignment, most: int) -> int:
        return self._objective.trials_at_once(assignment, most)

    def advance(self, assignment: Assignment) -> Event:
        """A trial whose relay died waits here, and goes on when another asks for it."""
        fresh = threading.Lock(), run_trial(self._objective, assignment, self._store)
        lock, events = self._running.setdefault(assignment.trial, fresh)
        with lock:
            return next(events)

    def close(self, trial: int) -> None:
        if running := self._running.pop(trial, None):
            lock, events = running
            with lock:
                events.close()


class _Registry:
    """It owns the hosts, so that they outlive any worker and end with the driver."""

    def __init__(self, objective: Objective, run_location: str) -> None:
        self._arguments = objective, run_location
        self._hosts: dict[Gpu, tuple[str, Actor]] = {}

    def host(self, gpu: Gpu) -> tuple[str, Actor]:
        if gpu not in self._hosts:
            kind = _on_node(_Host, gpu[0], max_concurrency=2 * MOST_PER_GPU)
            self._hosts[gpu] = uuid.uuid4().hex, kind.remote(gpu, *self._arguments)
        return self._hosts[gpu]

    def discard(self, gpu: Gpu, name: str) -> None:
        if gpu in self._hosts and self._hosts[gpu][0] == name:
            ray.kill(self._hosts.pop(gpu)[1])


class GpuHosts:
    """A handle that the driver makes and the workers use."""

    def __init__(self, objective: Objective, run_location: str) -> None:
        kind = _on_node(_Registry, ray.get_runtime_context().get_node_id())
        self._registry: Actor = kind.remote(objective, run_location)

    def close(self) -> None:
        ray.kill(self._registry)

    def run(self, assignment: Assignment) -> Generator[Event, None, None]:
        with self._own_host() as (host, discard):
            try:
                while not isinstance(event := _result(host.advance.remote(assignment)), TrialEnded):
                    yield event
            finally:
                with suppress(RayError):  # The result stands, even if the host has just died.
                    ray.get(host.close.remote(assignment.trial))
            if event.status == "failed" and not event.out_of_memory:
                discard()  # A CUDA error would fail every later trial in the process.
        yield event

    def trials_at_once(self, assignment: Assignment, most: int) -> int:
        """Measured on some GPU of the cluster. If that fails, the first trials will show why."""

        def measure() -> int:
            with self._own_host() as (host, _):
                return _result(host.trials_at_once.remote(assignment, most))

        with suppress(RayError):
            return int(ray.get(ray.remote(num_gpus=1, num_cpus=0, max_retries=0)(measure).remote()))
        return 1

    @contextmanager
    def _own_host(self) -> Iterator[tuple[Actor, Callable[[], None]]]:
        devices = tuple(sorted(item for item in os.environ.items() if item[0].endswith("_VISIBLE_DEVICES")))
        gpu = ray.get_runtime_context().get_node_id(), devices
        name, host = ray.get(self._registry.host.remote(gpu))

        def discard() -> None:
            ray.get(self._registry.discard.remote(gpu, name))

        try:
            yield host, discard
        except Exception:
            discard()
            raise


def _on_node(kind: type, node: str, **options: int) -> Actor:
    return ray.remote(kind).options(num_cpus=0, label_selector={"ray.io/node-id": node}, **options)


def _result(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayTaskError as error:
        raise error.cause from None
