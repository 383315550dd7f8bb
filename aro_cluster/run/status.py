"""Where a run stands. `aro status` and the live progress both show this."""

from collections import Counter
from typing import Any, Literal, get_args

import msgspec

from aro_cluster.run.conclusion import Conclusion, conclusion_of
from aro_cluster.run.heartbeat import Heartbeat, TrialProgress
from aro_cluster.run.pace import seconds_left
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
    state: Literal["running", "interrupted", "out of time", "finished"]
    model: str
    strategy: str
    epochs: int
    budget: int
    spent: float
    """In full trainings, with the running trials' epochs so far."""
    time_limit: float | None
    seconds_used: float
    trials: dict[str, int]
    running: list[TrialProgress]
    seconds_left: float | None
    defaults: Score | None
    best: Score | None
    best_hyperparameters: dict[str, Any] | None
    conclusion: Conclusion
    problems: list[Problem]


def score_of(trial: TrialEnded) -> Score:
    last = trial.curve[-1]
    return Score(trial.trial, last["fitness"], last["map50"], last["map50_95"])


def status_of(run: Run, heartbeat: Heartbeat | None) -> Status:
    search, best, baseline = run.search, run.best, run.baseline
    running = [each for each in heartbeat.running if each.trial not in run.ended] if heartbeat else []
    counts = Counter(trial.status for trial in run.ended.values())
    epochs = sum(max(len(each.curve), 1) for each in run.ended.values()) + sum(each.epochs for each in running)
    return Status(
        run=run.store.location,
        state="finished"
        if search.finished
        else "out of time"
        if run.out_of_time
        else "running"
        if heartbeat
        else "interrupted",
        model=run.spec.model,
        strategy=run.strategy,
        epochs=run.spec.epochs,
        budget=run.budget,
        spent=epochs / run.spec.epochs,
        time_limit=run.time_limit,
        seconds_used=run.seconds_used(heartbeat.time if heartbeat else 0),
        trials={status: counts[status] for status in get_args(TrialStatus)},
        running=running,
        seconds_left=seconds_left(run, running, heartbeat.slots) if heartbeat else None,
        defaults=score_of(baseline) if baseline else None,
        best=score_of(best) if best else None,
        best_hyperparameters=run.values(best.trial) if best else None,
        conclusion=conclusion_of(run),
        problems=[
            Problem(each.trial, each.status, each.cause, each.traceback)
            for each in run.ended.values()
            if each.broke
        ],
    )
