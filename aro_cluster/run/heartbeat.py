"""Whether a run's driver is alive, and what it is doing. Heartbeats advise; only the journal excludes."""

import socket
import time

import msgspec
import psutil

from aro_cluster.run.records import DriverStarted
from aro_datasets.store import Store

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
    slots: int
    running: list[TrialProgress]


def heartbeat_key(driver: DriverStarted) -> str:
    return f"heartbeats/{driver.id}.json"


def live_heartbeat(store: Store, driver: DriverStarted | None) -> Heartbeat | None:
    if driver is None or _provably_dead(driver):
        return None
    data = store.read_optional(heartbeat_key(driver))
    heartbeat = msgspec.json.decode(data, type=Heartbeat) if data else None
    return heartbeat if heartbeat and time.time() - heartbeat.time < FRESH_SECONDS else None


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
