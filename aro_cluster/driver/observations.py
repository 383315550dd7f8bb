"""Reads from a staged run's journal what its trainings have shown about scores and times."""

import math

import numpy as np

from aro_cluster.run.records import TrialEnded
from aro_cluster.run.replay import Run
from aro_cluster.search.staged.beliefs import FLOOR, Timing, table_of
from aro_cluster.search.staged.outlook import Seen, timed_work
from aro_cluster.search.staged.search import OWN_MOVES
from aro_cluster.search.staged.stages import Tuning
from aro_cluster.trainers.staged.values import StagedValues

_RECENT_TIMINGS, _RECENT_SCORES = 30, 200
_CLIMBING = 1.02
_SPARE_SHARE, _SPARE_SECONDS = 0.01, 5


def seen_in(run: Run, values: StagedValues) -> Seen:
    staged = run.staged
    assert staged
    regimes = {trial: run.regime(trial) for trial in run.started}
    sound = [each for each in run.ended.values() if not each.broke]
    # Other settings would blur what the size and the length do.
    untuned = {trial for trial, each in run.started.items() if each.candidate.move in OWN_MOVES}
    fitness = [(regimes[each.trial], each.fitness) for each in sound if each.trial in untuned]
    # Until something has trained, a failure says nothing of its network.
    ended = list(run.ended.values())
    later = ended[ended.index(sound[0]) :] if sound else []
    seen = Seen(
        [(regime, score) for regime, score in fitness if score is not None][-_RECENT_SCORES:],
        pending=[regimes[trial] for trial in staged.running if trial in untuned],
        failed=[regimes[each.trial] for each in later if each.broke and _blames_its_regime(run, each)],
        defaults=regimes[staged.defaults.trial] if staged.defaults else None,
        tuning_gain=_tuning_gain(run),
        proofs=staged.looks,
    )
    if not (run.time_limit and sound):
        return seen
    if sound[-1].hardware and sound[-1].hardware[-1].device.endswith("(cpu)"):
        seen = seen._replace(frozen_share=values.frozen_share)
    # The latest of each regime, and the latest of all: the hardware may change, and tuning repeats one regime.
    timeable = [each for each in sound if len(each.curve) > 1] or sound
    latest = {regimes[each.trial]: each for each in timeable}.values()
    timed = list({each.trial: each for each in (*latest, *timeable[-3:])}.values())[-_RECENT_TIMINGS:]
    return seen._replace(timings=[_timing(run, each, seen) for each in timed])


def _timing(run: Run, trial: TrialEnded, seen: Seen) -> Timing:
    """The pace is that of the epochs after the first, which also loads and compiles."""
    assert run.levers
    regime = run.regime(trial.trial)
    work, of_first = timed_work(run.levers, table_of([regime, regime._replace(epochs=1)]), seen)
    first, *others = (point["seconds"] for point in trial.curve)
    of_others = (work - of_first) * len(others) / max(regime.epochs - 1, 1)
    pace = max(sum(others) / of_others if others else first / of_first, 1e-9)
    whole = trial.seconds if trial.resumed else trial.time - run.started[trial.trial].time
    return Timing(regime, pace, max(whole - pace * (of_first + of_others), 0))


def _tuning_gain(run: Run) -> float:
    """How far the third best tuning trial is above the untuned one. The best two may be luck."""
    tuning = run.staged and run.staged.setup and isinstance(run.staged.stage, Tuning)
    scores = run.search.history.scores()[:, -1].clip(min=0) + FLOOR if tuning else np.empty(0)
    complete = np.sort(scores[np.isfinite(scores)])
    return max(math.log(complete[-3] / scores[0]), 0) if len(complete) >= 3 and scores[0] > FLOOR else 0


def _blames_its_regime(run: Run, trial: TrialEnded) -> bool:
    """Whether it broke with the recipe's values. Tuned ones may be at fault themselves."""
    move = run.started[trial.trial].candidate.move
    return move in ("race", "given") or (move == "proof" and trial.status != "diverged")


def is_climbing(trial: TrialEnded) -> bool:
    """Whether the fitness still rose in the last third of the training."""
    curve = [point["fitness"] for point in trial.curve]
    return bool(curve) and curve[-1] > _CLIMBING * curve[(2 * len(curve) - 1) // 3]


def spare_seconds(run: Run) -> float:
    """The time kept for storing the result and ending Ray."""
    return _SPARE_SECONDS + _SPARE_SHARE * (run.time_limit or 0)
