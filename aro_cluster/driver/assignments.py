"""What a worker is told about its trial."""

import msgspec

from aro_cluster.run.state import Run
from aro_cluster.trainers import Assignment


def defaults_assignment(run: Run, threads: int, devices: int, gpu: bool = False) -> Assignment:
    repeats = run.likely_trainings / devices
    return Assignment(0, 0, run.defaults, run.spec.epochs, run.spec.fitness, threads, repeats, gpu=gpu)


def assignment_of(run: Run, trial: int, threads: int, devices: int, gpu: bool = False) -> Assignment:
    return msgspec.structs.replace(
        defaults_assignment(run, threads, devices, gpu),
        trial=trial,
        seed=run.started[trial].seed,
        values=run.values(trial),
        epochs=run.length(trial),
        checkpoints=() if run.is_proof(trial) else run.search.checkpoints,
        scores_test=run.is_proof(trial),
        record=None if run.is_proof(trial) else run.record_fitness,
    )
