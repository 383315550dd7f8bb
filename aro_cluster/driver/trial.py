"""Runs one trial on a worker: trains it, saves its checkpoints, and says how it ended."""

import errno
import math
import socket
import time
import traceback
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from aro_cluster.run.checkpoints import (
    Checkpoint,
    DamagedCheckpointError,
    load_checkpoint,
    save_checkpoint,
    weights_key,
)
from aro_cluster.run.heartbeat import TrialProgress
from aro_cluster.run.records import Curve, Hardware, TrialEnded, TrialStatus, seconds_of
from aro_cluster.trainers import FITTED_LENGTH, Assignment, RunTrainer, Training
from aro_datasets.errors import AroError, StoreError, UnusableGpuError
from aro_datasets.redaction import redacted
from aro_datasets.storage.store import Store
from aro_detector.training.pacing import CheckpointPacer, Write

_MAX_CAUSE = 500
_MAX_TRACEBACK = 10_000

_announced: set[Hardware] = set()
"""The modes that this process has logged, so that it logs each once and not for each trial."""


@dataclass(frozen=True)
class AtStopEpoch:
    """The trial has reached a stop epoch. It goes on when the next event is asked for."""

    if_stopped: TrialEnded


@dataclass(frozen=True)
class Notice:
    """A line for the run's log."""

    text: str


Event = TrialProgress | AtStopEpoch | Notice | TrialEnded


def run_trial(trainer: RunTrainer, assignment: Assignment, store: Store) -> Generator[Event, None, None]:
    """Yields the progress after each epoch, and last of all how the trial ended. To stop it, close it."""
    attempt = _Attempt(assignment, store)
    try:
        yield from attempt.train(trainer)
    except (StoreError, UnusableGpuError):
        raise  # It says nothing about the hyperparameters, so the trial must stay open.
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StoreError(f"{error.filename or 'A write'}: {error.strerror}.") from error
        cause = str(error) if isinstance(error, AroError) else f"{type(error).__name__}: {error}"
        diverged = isinstance(error, FloatingPointError)
        trace = None if diverged else redacted(traceback.format_exc())[-_MAX_TRACEBACK:]
        status: TrialStatus = "diverged" if diverged else "failed"
        ending = attempt.ending(
            status, redacted(cause)[:_MAX_CAUSE], traceback=trace, out_of_memory=_is_out_of_memory(error)
        )
    else:
        ending = attempt.ending("complete", None, test=attempt.test, by_class=attempt.by_class)
    yield ending


def _is_out_of_memory(error: Exception) -> bool:
    """Whether memory ran out. Torch's and CuPy's types are known by name, since a trial may import neither."""
    return any(kind.__name__ in ("MemoryError", "OutOfMemoryError") for kind in type(error).__mro__)


class _Attempt:
    """One try at a trial. It keeps the curve so far, for the record of an error."""

    def __init__(self, assignment: Assignment, store: Store) -> None:
        self._assignment, self._store = assignment, store
        self._curve: Curve = []
        self._hardware: list[Hardware] = []
        self._earlier_hardware: list[Hardware] = []
        self._resumed = False
        self.test: dict[str, float] | None = None
        self.by_class: list[float | None] = []

    def ending(self, status: TrialStatus, cause: str | None, **more: Any) -> TrialEnded:
        more |= {"host": socket.gethostname(), "resumed": self._resumed}
        return TrialEnded(
            self._assignment.trial, status, self._curve.copy(), time.time(), self._hardware, cause, **more
        )

    def train(self, trainer: RunTrainer) -> Generator[Event, None, None]:
        assignment, trial = self._assignment, self._assignment.trial
        try:
            checkpoint = load_checkpoint(self._store, trial)
        except DamagedCheckpointError as error:
            checkpoint = None
            yield Notice(f"{error} Trial {trial} starts again.")
        if checkpoint:
            self._curve, self._resumed = checkpoint.curve, True
            self._hardware = self._earlier_hardware = checkpoint.hardware
        training = trainer.start(assignment, checkpoint.state if checkpoint else None)
        self._note_hardware(training.hardware)
        yield from self._epochs(training)
        if not self._curve:
            raise AroError("The training ended without a score.")
        self.by_class = training.by_class()
        if assignment.scores_test and (test := training.test_scores()):
            self.test = {**test, "fitness": self._fitness(test)}
        is_record = assignment.record is None or self._curve[-1]["fitness"] >= assignment.record
        if is_record and (weights := training.weights()):
            self._store.write(weights_key(trial), weights)

    def _fitness(self, metrics: Mapping[str, float]) -> float:
        return metrics["fitness"] if "fitness" in metrics else self._assignment.fitness.of(metrics)

    def _note_hardware(self, hardware: Hardware) -> None:
        """Puts the present hardware last in the trial's list. A mode that has trained nothing is dropped."""
        alike = partial(replace, mode=hardware.mode, reasons=hardware.reasons)  # Neither changes a result.
        others = [each for each in self._earlier_hardware if alike(each) != hardware]
        self._hardware = [*others, hardware]

    def _epochs(self, training: Training) -> Generator[Event, None, None]:
        assignment, curve, trial = self._assignment, self._curve, self._assignment.trial

        def prepare_save() -> Write:
            if (state := training.checkpoint()) is None:
                return lambda: None
            return partial(save_checkpoint, self._store, trial, Checkpoint(curve.copy(), self._hardware, state))

        began = time.monotonic()
        with CheckpointPacer() as pacer, closing(training.epochs()) as epochs:
            for metrics in epochs:
                self._note_hardware(hardware := training.hardware)
                if hardware.reasons and hardware not in _announced:
                    _announced.add(hardware)
                    how = f"Mode of {hardware.device} on {socket.gethostname()}: {hardware.mode}."
                    yield Notice(" ".join([how, *hardware.reasons]))
                point = {name: float(value) for name, value in metrics.items()}
                fitness = self._fitness(point)
                if not math.isfinite(fitness):
                    raise FloatingPointError(f"epoch {len(curve) + 1} gave {point}")
                # JSON has no NaN or infinity, so such a side metric is stored as missing.
                point = {name: value for name, value in point.items() if math.isfinite(value)}
                now = time.monotonic()
                curve.append(point | {"fitness": fitness, "seconds": now - began})
                began = now
                if len(curve) in assignment.stop_epochs:
                    # No save may let a resumed trial skip the decision, or land after a stop has cleared it.
                    pacer.wait()
                    yield AtStopEpoch(self.ending("stopped", f"After epoch {len(curve)} it was forecast to lose."))
                length = int(point.get(FITTED_LENGTH, assignment.epochs))
                if len(curve) < length:
                    pacer.save_if_due(prepare_save)
                yield TrialProgress(trial, len(curve), seconds_of(curve), fitness, hardware.device, length)
