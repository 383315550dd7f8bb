"""Where a run stands. `aro status` and the live progress both show this."""

from collections import Counter
from typing import Any, Literal, get_args

import msgspec

from aro_cluster.results.conclusion import Conclusion, conclusion_of
from aro_cluster.results.tables import trial_row
from aro_cluster.results.trade_off import ModelTried, trade_off
from aro_cluster.run.checkpoints import BEST_WEIGHTS, has_weights, weights_key
from aro_cluster.run.heartbeat import Heartbeat, TrialProgress, live_heartbeat
from aro_cluster.run.pace import epochs_spent, seconds_left
from aro_cluster.run.records import TrialEnded, TrialStatus
from aro_cluster.run.replay import Run
from aro_cluster.run.submissions import waiting_submissions
from aro_cluster.run.unfinished import last_progress
from aro_cluster.trainers.kinds import trainer_of

Phase = Literal["submitted", "running", "interrupted", "out of time", "finished"]


class Score(msgspec.Struct, frozen=True):
    trial: int
    fitness: float
    map50: float | None
    map50_95: float | None


class Problem(msgspec.Struct, frozen=True):
    """A trial that ended through a fault."""

    trial: int
    status: TrialStatus
    cause: str | None
    traceback: str | None


class Status(msgspec.Struct, frozen=True):
    """A summary of a run at one moment. Its fields are the keys of `aro status --json`."""

    run: str
    state: Phase
    trainer: str
    model: str
    strategy: str
    epochs: int
    budget: int
    spent: float
    """In full trainings, with the epochs so far of the running or unfinished trials."""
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
    slots: int | None
    resume_command: str
    weights: str | None = None
    """The weights of the training that the export repeats."""
    unfinished: list[TrialProgress] = []
    """The trials that were running when the driver left."""
    network: str = ""
    """The model and its backbone, in words."""
    revision: str | None = None
    """Of the pretrained network that the trials start from."""
    limit: str | None = None
    trade_off: list[ModelTried] = []
    """Both are a staged search's."""

    @property
    def network_and_revision(self) -> str:
        revision = self.revision and self.revision.removeprefix("sha256:")[:12]
        return f"{self.network}, revision {revision}" if revision else self.network


def score_of(run: Run, trial: TrialEnded) -> Score:
    return msgspec.convert(trial_row(run, trial), Score)


def _phase(run: Run, heartbeat: Heartbeat | None) -> Phase:
    if run.over:
        return "finished" if run.course.finished else "out of time"
    return "running" if heartbeat else "interrupted"


def status_of(run: Run, heartbeat: Heartbeat | None) -> Status:
    """The status that the journal and a live driver's heartbeat give. It reads nothing from the store."""
    best, baseline = run.best, run.baseline
    running = [each for each in heartbeat.running if each.trial not in run.ended] if heartbeat else []
    counts = Counter(trial.status for trial in run.ended.values())
    epochs = run.spent + epochs_spent(run, running)
    conclusion, trainer = conclusion_of(run), trainer_of(run)
    values = run.defaults if conclusion.trial is None else run.values(conclusion.trial)
    chosen = trainer.network_of(values)
    return Status(
        run=run.store.location,
        state=_phase(run, heartbeat),
        trainer=run.spec.trainer,
        model=chosen.model if chosen else trainer.settings(run.spec).model,
        strategy=run.strategy,
        epochs=values["epochs"] if chosen else run.spec.epochs,
        budget=run.budget,
        spent=epochs / run.spec.epochs,
        time_limit=run.time_limit,
        seconds_used=run.seconds_used(heartbeat.time if heartbeat else 0),
        trials={status: counts[status] for status in get_args(TrialStatus)},
        running=running,
        seconds_left=seconds_left(run, running, heartbeat.slots) if heartbeat and heartbeat.slots else None,
        defaults=score_of(run, baseline) if baseline else None,
        best=score_of(run, best) if best else None,
        best_hyperparameters=run.values(best.trial) if best else None,
        conclusion=conclusion,
        problems=[
            Problem(each.trial, each.status, each.cause, each.traceback)
            for each in run.ended.values()
            if each.broke
        ],
        slots=heartbeat.slots if heartbeat else None,
        resume_command=run.resume_command(),
        network=chosen.name if chosen else trainer.network(run.spec),
        revision=chosen.revision if chosen else run.revision,
        limit=run.levers.limit if run.levers else None,
        trade_off=trade_off(run),
    )


def current_status(run: Run) -> Status:
    """The whole status, with the heartbeat, waiting submissions and weights that the store holds."""
    status = status_of(run, heartbeat := live_heartbeat(run.store, run.driver))
    if not heartbeat:
        left = last_progress(run)
        spent = status.spent + epochs_spent(run, left.running) / run.spec.epochs
        status = msgspec.structs.replace(
            status, unfinished=left.running, spent=spent, seconds_used=run.seconds_used(left.time)
        )
    if status.state != "running" and waiting_submissions(run.store):
        status = msgspec.structs.replace(status, state="submitted")
    trial = status.conclusion.exported_trial
    if trial is not None and has_weights(run.store, trial):
        is_copied = run.staged and run.over and not heartbeat and BEST_WEIGHTS in run.store.names()
        key = BEST_WEIGHTS if is_copied else weights_key(trial)
        status = msgspec.structs.replace(status, weights=run.store.locate(key))
    return status
