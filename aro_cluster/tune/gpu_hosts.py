"""One actor for each GPU trains all of its trials, because processes would take turns on it.

Tune's own workers stay thin: each holds a share of a GPU, and relays what that GPU's host reports.
"""

import os
import threading
import uuid
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from aro_cluster.driver.trial import Event, run_trial
from aro_cluster.run.records import TrialEnded
from aro_cluster.trainers import Assignment, RunTrainer
from aro_cluster.tune.cluster.faults import Damaged, NodeFault, fault_of
from aro_cluster.tune.cluster.placing import among, on_node
from aro_cluster.tune.cluster.resources import MOST_PER_GPU
from aro_datasets.errors import StoreError, UnusableGpuError
from aro_datasets.storage.store import worker_store

Actor = Any
Gpu = tuple[str, tuple[tuple[str, str], ...]]
"""A node, and the environment variables with which Ray assigned one of its GPUs."""
_MEASUREMENT = -1
"""Stands for a trial's number."""


class _Host:
    """The actor that trains all trials of one GPU."""

    def __init__(self, gpu: Gpu, trainer: RunTrainer, run_location: str) -> None:
        os.environ.update(gpu[1])
        self._trainer, self._store = trainer, worker_store(run_location)
        self._running: dict[int, tuple[threading.Lock, Generator[Event, None, None]]] = {}

    def trials_at_once(self, assignment: Assignment, most: int) -> int:
        return self._trainer.trials_at_once(assignment, most)

    def advance(self, assignment: Assignment) -> Event:
        """Trains up to the trial's next event. If its worker has died, it waits here until another asks."""
        fresh = threading.Lock(), run_trial(self._trainer, assignment, self._store)
        lock, events = self._running.setdefault(assignment.trial, fresh)
        with lock:
            return next(events)

    def close(self, trial: int) -> None:
        if running := self._running.pop(trial, None):
            lock, events = running
            with lock:
                events.close()


class _Registry:
    """The actor that starts and owns the hosts, so that they outlive any worker and end with the driver."""

    def __init__(self, trainer: RunTrainer, run_location: str) -> None:
        self._arguments = trainer, run_location
        self._hosts: dict[Gpu, tuple[str, Actor]] = {}
        self._last_gpu: dict[int, Gpu] = {}

    def host(self, gpu: Gpu, trial: int) -> tuple[str, Actor]:
        if self._last_gpu.get(trial) != gpu:
            self.let_go(trial)
        self._last_gpu[trial] = gpu
        if gpu not in self._hosts:
            kind = on_node(_Host, gpu[0], max_concurrency=2 * MOST_PER_GPU)
            self._hosts[gpu] = uuid.uuid4().hex, kind.remote(gpu, *self._arguments)
        return self._hosts[gpu]

    def let_go(self, trial: int) -> None:
        if (gpu := self._last_gpu.pop(trial, None)) in self._hosts:
            self._hosts[gpu][1].close.remote(trial)

    def end_hosts_on(self, node: str) -> None:
        for gpu in [gpu for gpu in self._hosts if gpu[0] == node]:
            ray.kill(self._hosts.pop(gpu)[1])

    def discard(self, gpu: Gpu, name: str) -> None:
        if gpu in self._hosts and self._hosts[gpu][0] == name:
            ray.kill(self._hosts.pop(gpu)[1])

    def end_host_of(self, trial: int) -> None:
        if (gpu := self._last_gpu.get(trial)) in self._hosts:
            ray.kill(self._hosts.pop(gpu)[1])


class GpuHosts:
    """The driver's control of the hosts. Workers find them by its `name`."""

    def __init__(self, trainer: RunTrainer, run_location: str) -> None:
        self.name = f"aro-gpu-hosts-{uuid.uuid4().hex}"
        kind = on_node(
            _Registry,
            ray.get_runtime_context().get_node_id(),
            name=self.name,
            max_restarts=-1,
            max_task_retries=-1,
        )
        self._registry: Actor = kind.remote(trainer, run_location)

    def close(self) -> None:
        ray.kill(self._registry)

    def end_host_of(self, trial: int) -> None:
        """Kills the trial's host, since a thread cannot be ended alone. Its other trials are resumed."""
        ray.get(self._registry.end_host_of.remote(trial))

    def end_measuring_host(self) -> None:
        self.end_host_of(_MEASUREMENT)

    def end_hosts_on(self, node: str) -> None:
        ray.get(self._registry.end_hosts_on.remote(node))

    def let_go(self, trial: int) -> None:
        """Frees what a trial that will not go on still holds in its host."""
        ray.get(self._registry.let_go.remote(trial))

    def trials_at_once(self, assignment: Assignment, most: int, nodes: Collection[str]) -> Any:
        """Starts measuring on a GPU of one of these nodes. Returns a future of the number, or of a fault."""
        task = ray.remote(num_gpus=1, num_cpus=0, max_retries=0, label_selector=among(nodes))(_measure)
        return task.remote(self.name, assignment, most)


def run_on_host(hosts: str, assignment: Assignment) -> Generator[Event, None, None]:
    """Has the host of this worker's GPU train the trial, and yields its events."""
    with _own_host(hosts, assignment.trial) as (host, discard):
        try:
            while not isinstance(event := _result(host.advance.remote(assignment)), TrialEnded):
                yield event
        finally:
            with suppress(RayError):  # The result stands, even if the host has just died.
                ray.get(host.close.remote(assignment.trial))
        if event.status == "failed" and not event.out_of_memory:
            discard()  # A CUDA error would fail every later trial in the process.
    yield event


def _measure(hosts: str, assignment: Assignment, most: int) -> int | NodeFault | Damaged:
    try:
        with _own_host(hosts, _MEASUREMENT) as (host, _):
            return _result(host.trials_at_once.remote(assignment, most))
    except (StoreError, UnusableGpuError) as error:
        return fault_of(error)


@contextmanager
def _own_host(hosts: str, trial: int) -> Iterator[tuple[Actor, Callable[[], None]]]:
    """Yields the host of this worker's GPU, and a function that kills it. An error kills it too."""
    devices = tuple(sorted(item for item in os.environ.items() if item[0].endswith("_VISIBLE_DEVICES")))
    gpu, registry = (ray.get_runtime_context().get_node_id(), devices), ray.get_actor(hosts)
    name: str
    host: Actor
    name, host = ray.get(registry.host.remote(gpu, trial))

    def discard() -> None:
        ray.get(registry.discard.remote(gpu, name))

    try:
        yield host, discard
    except Exception:
        discard()
        raise


def _result(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayTaskError as error:
        raise error.cause from None
