"""One trial, as a worker runs it."""

import math
import time
import traceback
from collections.abc import Generator, Iterator
from contextlib import closing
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


Event = TrialProgress | TrialEnded


def run_trial(objective: Objective, assignment: Assignment, store: Store) -> Generator[Event, None, None]:
    """Yields the progress after each epoch, and last of all how the trial ended."""
    curve: Curve = []
    hardware: list[Hardware] = []
    status: TrialStatus = "complete"
    cause = trace = None
    try:
        yield from _train(objective, assignment, store, curve, hardware)
    except StoreError:
        raise  # It says nothing about the hyperparameters, so the trial must stay open.
    except Exception as error:
        status = "diverged" if isinstance(error, FloatingPointError) else "failed"
        cause = (str(error) if isinstance(error, AroError) else f"{type(error).__name__}: {error}")[:_MAX_CAUSE]
        trace = traceback.format_exc()[-_MAX_TRACEBACK:] if status == "failed" else None
    yield TrialEnded(assignment.trial, status, curve, time.time(), hardware, cause, trace)


def _train(
    objective: Objective, assignment: Assignment, store: Store, curve: Curve, hardware: list[Hardware]
) -> Iterator[TrialProgress]:
    """Adds to `curve` and `hardware` as it goes, so that they outlive an error."""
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
            if len(curve) < assignment.epochs:
                pacer.save_if_due(prepare_save)
            yield TrialProgress(
                trial, len(curve), seconds_of(curve), curve[-1]["fitness"], training.hardware.device
            )
    if len(curve) != assignment.epochs:
        raise AroError(f"The training gave {len(curve)} epochs instead of {assignment.epochs}.")
