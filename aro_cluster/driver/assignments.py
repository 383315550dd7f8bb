"""Turns the search's choice into a trial's first record, and that into a worker's assignment."""

import math
import time

import msgspec

from aro_cluster.run.records import TrialStarted
from aro_cluster.run.replay import Run
from aro_cluster.search.history import Candidate
from aro_cluster.search.staged.choices import STRETCH
from aro_cluster.trainers import Assignment
from aro_cluster.trainers.kinds import trainer_of


def start_record(run: Run, candidate: Candidate, seed: int, spare: float | None = None) -> TrialStarted:
    """The record that starts a trial. It holds the length and cost, so that a replay needs no trainer."""
    trainer, values = trainer_of(run), run.defaults | candidate.values
    final_epochs = run.spec.final_epochs if candidate.move == "proof" and not run.staged else None
    epochs = final_epochs or trainer.settings(run.spec, values).epochs
    cost = trainer.cost(values, epochs)
    own_epochs = None if epochs == run.usual_length(candidate) else epochs
    return TrialStarted(candidate, seed, time.time(), own_epochs, None if cost == epochs else cost, spare)


def defaults_assignment(run: Run, threads: int, devices: int, gpu: bool = False) -> Assignment:
    """A training of the defaults that is no trial, for timing and for measuring memory."""
    repeats = run.likely_trainings / devices
    epochs = run.levers.defaults.epochs if run.levers else run.spec.epochs
    return Assignment(0, 0, run.defaults, epochs, run.spec.fitness, threads, repeats, gpu=gpu)


def assignment_of(run: Run, trial: int, threads: int, devices: int, gpu: bool = False) -> Assignment:
    # The forecast compares only trials of one length.
    may_stop = trial in run.search.history.rows and run.length(trial) == run.search.epochs
    is_defaults = run.started[trial].candidate.move == "given"
    counts_in_proof = is_defaults and bool(run.staged or run.length(trial) == run.spec.proof_epochs)
    assignment = msgspec.structs.replace(
        defaults_assignment(run, threads, devices, gpu),
        trial=trial,
        seed=run.started[trial].seed,
        values=run.values(trial),
        epochs=run.length(trial),
        stop_epochs=run.search.stop_epochs if may_stop else (),
        scores_test=run.is_proof(trial) or counts_in_proof,
        record=None if run.is_proof(trial) else run.record_fitness,
    )
    return _staged(run, assignment) if run.staged else assignment


def _staged(run: Run, assignment: Assignment) -> Assignment:
    assert run.levers
    started, replace = run.started[assignment.trial], msgspec.structs.replace
    if assignment.trial not in run.search.history.rows:
        # No other trial has its shapes, and it is the result if the final training fails.
        assignment = replace(assignment, repeats=1, record=None)
    if started.spare is None or not run.time_limit:
        return assignment
    least, most = run.levers.epochs
    lengths = 1 if least == most else least, min(math.ceil(STRETCH * assignment.epochs), most)
    seconds = run.time_limit - started.spare - run.seconds_used(time.time())
    return replace(assignment, seconds=seconds, lengths=lengths)
