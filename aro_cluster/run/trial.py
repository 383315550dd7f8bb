"""One trial, as a worker runs it."""

import math
import time
import traceback
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from aro_cluster.objectives import Assignment, Objective
from aro_cluster.run.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from aro_cluster.run.heartbeat import TrialProgress
from aro_cluster.run.records import Curve, Hardware, TrialEnded, TrialStatus, seconds_of
from aro_datasets.errors import AroError, StoreError
from aro_datasets.store import Store
from aro_detector.pacing import CheckpointPacer, Write

_MAX_CAUSE = 500
_MAX_TRACEBACK = 10_000


@dataclass(frozen=True)
class AtCheckpoint:
    if_stopped: TrialEnded


Event = TrialProgress | AtCheckpoint | TrialEnded


def run_trial(objective: Objective, assignment: Assignment, store: Store) -> Generator[Event, None, None]:
    """Yields the progress after each epoch, and last of all how the trial ended. To stop it, close it."""
    curve: Curve = []
    hardware: list[Hardware] = []
    status: TrialStatus = "complete"
    cause = trace = test = None
    try:
        test = yield from _train(objective, assignment, store, curve, hardware)
    except StoreError:
        raise  # It says nothing about the hyperparameters, so the trial must stay open.
    except Exception as error:
        status = "diverged" if isinstance(error, FloatingPointError) else "failed"
        cause = (str(error) if isinstance(error, AroError) else f"{type(error).__name__}: {error}")[:_MAX_CAUSE]
        trace = traceback.format_exc()[-_MAX_TRACEBACK:] if status == "failed" else None
    yield TrialEnded(assignment.trial, status, curve, time.time(), hardware, cause, trace, test)


def _train(
    objective: Objective, assignment: Assignment, store: Store, curve: Curve, hardware: list[Hardware]
) -> Generator[Event, None, dict[str, float] | None]:
    """Adds to `curve` and `hardware` as it goes, so that they outlive an error. Returns the test scores."""
    trial = assignment.trial
    checkpoint = load_checkpoint(store, trial)
    if checkpoint:
        curve += checkpoint.curve
        hardware += checkpoint.hardware
    state = checkpoint.state if checkpoint else None
    training = objective.start(assignment, state)
    if training.hardware not in hardware:
        hardware.append(training.hardware)

    def prepare_save() -> Write:
        return partial(save_checkpoint, store, trial, Checkpoint(curve.copy(), hardware, training.checkpoint()))

    began = time.monotonic()
    with CheckpointPacer() as pacer, closing(training.epochs()) as epochs:
        for metrics in epochs:
            point = {name: float(value) for name, value in metrics.items()}
            if not all(map(math.isfinite, point.values())):
                raise FloatingPointError(f"epoch {len(curve) + 1} gave {point}")
            now = time.monotonic()
            curve.append(point | {"fitness": assignment.fitness.of(point), "seconds": now - began})
            began = now
            if len(curve) in assignment.checkpoints:
                # No save may let a resumed trial skip the decision, or land after a stop has cleared it.
                pacer.wait()
                cause = f"After epoch {len(curve)} it was forecast to lose."
                yield AtCheckpoint(TrialEnded(trial, "stopped", curve.copy(), time.time(), hardware, cause))
            if len(curve) < assignment.epochs:
                pacer.save_if_due(prepare_save)
            fitness, device = curve[-1]["fitness"], training.hardware.device
            yield TrialProgress(trial, len(curve), seconds_of(curve), fitness, device, assignment.epochs)
    if len(curve) != assignment.epochs:
        raise AroError(f"The training gave {len(curve)} epochs instead of {assignment.epochs}.")
    test = training.test_scores() if assignment.scores_test else None
    return {**test, "fitness": assignment.fitness.of(test)} if test else None
