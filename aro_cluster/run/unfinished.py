"""Keeps how far the open trials had got when their driver left. It is only shown, and decides nothing."""

from contextlib import suppress

import msgspec

from aro_cluster.run.heartbeat import Heartbeat, TrialProgress, heartbeat_key
from aro_cluster.run.replay import Run

_KEY = "unfinished.json"


def save_progress(run: Run, heartbeat: Heartbeat) -> None:
    """Stores the open trials' progress as a driver leaves."""
    if run.course.running:
        run.store.write(_KEY, msgspec.json.encode(_merged(run, [heartbeat, *_stored(run)])))
    else:
        run.store.delete(_KEY)


def last_progress(run: Run) -> Heartbeat:
    """Reads the open trials' progress in a run that has no driver."""
    return _merged(run, _stored(run) if run.course.running else [])


def _stored(run: Run) -> list[Heartbeat]:
    """Reads the saved progress, and the heartbeat that a killed driver has left."""
    found = []
    for key in [_KEY, *([heartbeat_key(run.driver)] if run.driver else [])]:
        with suppress(msgspec.DecodeError):
            found.append(msgspec.json.decode(run.store.read_optional(key) or b"", type=Heartbeat))
    return found


def _merged(run: Run, heartbeats: list[Heartbeat]) -> Heartbeat:
    furthest = {trial: TrialProgress(trial) for trial in sorted(run.course.running)}
    for each in (each for heartbeat in heartbeats for each in heartbeat.running):
        if each.trial in furthest and each.epochs > furthest[each.trial].epochs:
            furthest[each.trial] = each
    return Heartbeat(max((each.time for each in heartbeats), default=0), 0, list(furthest.values()))
