"""Writes and follows the logs of a run's drivers, which are stored with the run."""

import math
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Literal

import msgspec

from aro_cluster.run.heartbeat import fresh_heartbeat, fresh_heartbeat_key
from aro_cluster.run.records import DriverStarted
from aro_cluster.run.submissions import waiting_submissions
from aro_datasets.redaction import redacted
from aro_datasets.storage.store import Store

_FOLDER = "logs"
_FOLLOW_SECONDS = 1.0
_LISTING_SECONDS = 5


class Ending(msgspec.Struct, frozen=True):
    """Why a driver left a run unfinished."""

    how: Literal["stopped", "interrupted", "failed"]
    cause: str
    log_bytes: int
    """The size of its log before the line that gives the cause."""


def ending_key(driver_id: str) -> str:
    return f"{_FOLDER}/{driver_id}.json"


def new_log_key(store: Store, driver: DriverStarted) -> str:
    """Makes a key that sorts after the run's other logs, whatever the drivers' clocks say."""
    return f"{_FOLDER}/driver-{len(_log_names(store)):06d}-{driver.id}.txt"


def _log_names(store: Store, driver_id: str = "") -> list[str]:
    return [name for name in store.names(_FOLDER) if name.endswith(f"{driver_id}.txt")]


class Log:
    """A driver's messages with their times, in memory. Secrets are removed as they are added."""

    def __init__(self) -> None:
        self.lines: list[tuple[float, str]] = []

    def add(self, text: str) -> None:
        self.lines.append((time.time(), redacted(text)))

    def to_bytes(self) -> bytes:
        lines = (f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%SZ}  {text}\n" for at, text in self.lines[:])
        return "".join(lines).encode(errors="replace")


class LogReader:
    """Fetches each part of the logs once. With `only`, a driver's id, it leaves that one's error to `ending`."""

    def __init__(self, store: Store, only: str = "") -> None:
        self._store, self._only = store, only
        self._bytes_read: dict[str, int] = {}
        self._listed = -math.inf
        self.ending: Ending | None = None

    def follow(self, show: Callable[[str], None], is_over: Callable[[], bool]) -> None:
        """Shows each line, old and new, until `is_over` says so."""
        over = False
        while not over:
            over = is_over()
            for name in self._growing(over):
                for line in self._new_bytes(name).decode(errors="replace").splitlines():
                    show(line)
            time.sleep(0 if over else _FOLLOW_SECONDS)

    def _growing(self, over: bool) -> list[str]:
        """Names the latest log, and any that have appeared since."""
        names = list(self._bytes_read)[-1:]
        if over or not names or time.monotonic() - self._listed >= _LISTING_SECONDS:
            self._listed = time.monotonic()
            names += [name for name in _log_names(self._store, self._only) if name not in self._bytes_read]
        return names

    def _new_bytes(self, name: str) -> bytes:
        start = self._bytes_read.get(name, 0)
        data = self._store.read_from(f"{_FOLDER}/{name}", start)
        self._bytes_read[name] = start + len(data)
        if data and self._only and (ending := self._store.read_optional(ending_key(self._only))):
            self.ending = msgspec.json.decode(ending, type=Ending)
            if self.ending.how == "failed":
                return data[: max(self.ending.log_bytes - start, 0)]
        return data


class Activity:
    """Tells whether any driver is at work or on its way. While one lives, asking takes one request."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._heartbeat_key: str | None = None

    def has_ended(self) -> bool:
        if self._heartbeat_key and fresh_heartbeat(self._store, self._heartbeat_key):
            return False
        # In this order, because a job writes its heartbeat and then deletes its submission.
        waiting = waiting_submissions(self._store)
        self._heartbeat_key = fresh_heartbeat_key(self._store)
        return not (waiting or self._heartbeat_key)
