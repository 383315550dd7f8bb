"""Turns the search's choice into a trial's first record, and that into a worker's assignment."""

import time

import msgspec

from aro_cluster.run.records import TrialStarted
from aro_cluster.run.replay import Run
from aro_cluster.search.history import Candidate
from aro_cluster.trainers import Assignment
from aro_cluster.trainers.kinds import trainer_of


def start_record(run: Run, candidate: Candidate, seed: int) -> TrialStarted:
    """The record that starts a trial. It holds the length and cost, so that a replay needs no trainer."""
    trainer, values = trainer_of(run), run.defaults | candidate.values
    final_epochs = run.spec.final_epochs if candidate.move == "proof" else None
    epochs = final_epochs or trainer.settings(run.spec, values).epochs
    cost = trainer.cost(values, epochs)
    own_epochs = None if epochs == run.usual_length(candidate) else epochs
    return TrialStarted(candidate, seed, time.time(), own_epochs, None if cost == epochs else cost)


def defaults_assignment(run: Run, threads: int, devices: int, gpu: bool = False) -> Assignment:
    """A training of the defaults that is no trial, for timing and for measuring memory."""
    repeats = run.likely_trainings / devices
    return Assignment(0, 0, run.defaults, run.spec.epochs, run.spec.fitness, threads, repeats, gpu=gpu)


def assignment_of(run: Run, trial: int, threads: int, devices: int, gpu: bool = False) -> Assignment:
    # The forecast compares only trials of one length.
    may_stop = not run.is_proof(trial) and run.length(trial) == run.spec.epochs
    return msgspec.structs.replace(
        defaults_assignment(run, threads, devices, gpu),
        trial=trial,
        seed=run.started[trial].seed,
        values=run.values(trial),
        epochs=run.length(trial),
        stop_epochs=run.search.stop_epochs if may_stop else (),
        scores_test=run.is_proof(trial),
        record=None if run.is_proof(trial) else run.record_fitness,
    )
