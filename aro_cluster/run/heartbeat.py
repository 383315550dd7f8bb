"""Whether a run's driver is alive, and what it is doing. Heartbeats advise; only the journal excludes."""

import socket

import msgspec
import psutil

from aro_cluster.run.records import DriverStarted
from aro_datasets.storage.store import Store

FOLDER = "heartbeats"
INTERVAL_SECONDS = 5
FRESH_SECONDS = 45


class TrialProgress(msgspec.Struct, frozen=True):
    trial: int
    epochs: int = 0
    seconds: float = 0.0
    fitness: float | None = None
    device: str | None = None
    length: int = 0


class Heartbeat(msgspec.Struct, frozen=True):
    time: float
    """By the driver's clock, which says nothing of its age on another machine."""
    slots: int
    running: list[TrialProgress]
    checked: bool = False
    """Whether the cluster has passed its checks."""


def heartbeat_key(driver: DriverStarted) -> str:
    return f"{FOLDER}/{driver.id}.json"


def stop_key(driver: DriverStarted) -> str:
    """Whoever writes it asks the driver to stop."""
    return f"{FOLDER}/{driver.id}.stop"


def live_heartbeat(store: Store, driver: DriverStarted | None) -> Heartbeat | None:
    if driver is None or _provably_dead(driver):
        return None
    return fresh_heartbeat(store, heartbeat_key(driver))


def fresh_heartbeat_key(store: Store) -> str | None:
    """Of any driver, without reading the journal."""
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
