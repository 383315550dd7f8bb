"""Where a run stands. `aro status` and the live progress both show this."""

from collections import Counter
from typing import Any, Literal, get_args

import msgspec

from aro_cluster.run.heartbeat import Heartbeat, TrialProgress
from aro_cluster.run.records import TrialEnded, TrialStatus
from aro_cluster.run.state import Run


class Score(msgspec.Struct, frozen=True):
    trial: int
    fitness: float
    map50: float
    map50_95: float


class Problem(msgspec.Struct, frozen=True):
    trial: int
    status: TrialStatus
    cause: str | None
    traceback: str | None


class Status(msgspec.Struct, frozen=True):
    run: str
    state: Literal["running", "interrupted", "finished"]
    model: str
    epochs: int
    budget: int
    spent: float
    """In full trainings, with the running trials' epochs so far."""
    trials: dict[str, int]
    running: list[TrialProgress]
    seconds_left: float | None
    defaults: Score | None
    best: Score | None
    best_hyperparameters: dict[str, Any] | None
    problems: list[Problem]


def score_of(trial: TrialEnded) -> Score:
    last = trial.curve[-1]
    return Score(trial.trial, last["fitness"], last["map50"], last["map50_95"])


def status_of(run: Run, heartbeat: Heartbeat | None) -> Status:
    search, best, baseline = run.search, run.best, run.baseline
    running = [each for each in heartbeat.running if each.trial not in run.ended] if heartbeat else []
    counts = Counter(trial.status for trial in run.ended.values())
    return Status(
        run=run.store.location,
        state="finished" if search.finished else "running" if heartbeat else "interrupted",
        model=run.spec.model,
        epochs=run.spec.epochs,
        budget=search.budget,
        spent=(search.spent + sum(each.epochs for each in running)) / run.spec.epochs,
        trials={status: counts[status] for status in get_args(TrialStatus)},
        running=running,
        seconds_left=_seconds_left(run, running, heartbeat.slots) if heartbeat else None,
        defaults=score_of(baseline) if baseline else None,
        best=score_of(best) if best else None,
        best_hyperparameters=run.values(best.trial) if best else None,
        problems=[
            Problem(each.trial, each.status, each.cause, each.traceback)
            for each in run.ended.values()
            if each.cause
        ],
    )


def _seconds_left(run: Run, running: list[TrialProgress], slots: int) -> float | None:
    length = run.spec.epochs
    timed = [(len(each.curve), each.seconds) for each in run.ended.values()]
    epochs, seconds = map(
        sum, zip((0, 0.0), *timed, *((each.epochs, each.seconds) for each in running), strict=True)
    )
    if not epochs:
        return None
    # Trials are not divisible: each one still to come goes to the slot that is free first.
    queues = sorted([length - each.epochs for each in running] + [0] * (slots - len(running)))
    to_come = (run.search.budget * length - run.search.spent) // length - len(running)
    rounds, extra = divmod(to_come, len(queues))
    longest = max(queue + length * (rounds + (place < extra)) for place, queue in enumerate(queues))
    return float(longest * seconds / epochs)
