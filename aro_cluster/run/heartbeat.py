"""Heartbeats show whether a run's driver is alive, and what it is doing. Only the journal shuts a driver out."""

import socket
import time
from dataclasses import dataclass, field

import msgspec
import psutil

from aro_cluster.run.records import DriverStarted
from aro_datasets.storage.store import Store

FOLDER = "heartbeats"
INTERVAL_SECONDS = 5
FRESH_SECONDS = 45


class TrialProgress(msgspec.Struct, frozen=True):
    """How far a running trial has got, of the `length` epochs that it has."""

    trial: int
    epochs: int = 0
    seconds: float = 0.0
    fitness: float | None = None
    device: str | None = None
    length: int = 0


class Heartbeat(msgspec.Struct, frozen=True):
    """What a driver stores every few seconds."""

    time: float
    """By the driver's clock, which says nothing of its age on another machine."""
    slots: int
    running: list[TrialProgress]
    checked: bool = False
    """Whether the cluster has passed its checks."""


@dataclass
class Progress:
    """What a driver is doing now, from which its heartbeats are made."""

    slots: int
    running: dict[int, TrialProgress] = field(default_factory=dict)
    checked: bool = False
    changed: bool = False
    """Set it to have the next heartbeat written early."""

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(time.time(), self.slots, list(self.running.values()), self.checked)


def heartbeat_key(driver: DriverStarted) -> str:
    return f"{FOLDER}/{driver.id}.json"


def stop_key(driver: DriverStarted) -> str:
    """The key that `aro stop` writes, to ask the driver to stop."""
    return f"{FOLDER}/{driver.id}.stop"


def live_heartbeat(store: Store, driver: DriverStarted | None) -> Heartbeat | None:
    """Returns the driver's heartbeat, unless that is old or its process is known to have ended."""
    if driver is None or _provably_dead(driver):
        return None
    return fresh_heartbeat(store, heartbeat_key(driver))


def fresh_heartbeat_key(store: Store) -> str | None:
    """Finds the fresh heartbeat of any driver, without reading the journal."""
    keys = (f"{FOLDER}/{name}" for name in store.names(FOLDER))
    return next((key for key in keys if fresh_heartbeat(store, key)), None)


def fresh_heartbeat(store: Store, key: str) -> Heartbeat | None:
    data = store.read_recent(key, FRESH_SECONDS)
    try:
        return msgspec.json.decode(data or b"", type=Heartbeat)
    except msgspec.DecodeError:
        return None  # A live driver soon writes another.


def _provably_dead(driver: DriverStarted) -> bool:
    if driver.host != socket.gethostname():
        return False
    try:
        process = psutil.Process(driver.pid)
        pid_reused = abs(process.create_time() - driver.process_start) > FRESH_SECONDS
        return pid_reused or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False
