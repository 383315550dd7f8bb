"""How fast a run trains, and how long the rest will take."""

import itertools
import math
import time
from collections.abc import Collection

from aro_cluster.run.heartbeat import TrialProgress
from aro_cluster.run.replay import Run

_RECENT_TRIALS = 20


def epochs_spent(run: Run, running: Collection[TrialProgress]) -> float:
    """What the running trials have taken from the budget so far."""
    return sum(run.cost_of_epochs(each.trial, each.epochs) for each in running if each.trial in run.started)


def epoch_seconds(run: Run, running: Collection[TrialProgress]) -> float | None:
    """The seconds that an epoch takes in one slot. Only recent trials count, since the hardware may change."""
    recent = list(itertools.islice(reversed(run.ended.values()), _RECENT_TRIALS))
    epochs = sum(map(run.cost, recent)) + epochs_spent(run, running)
    seconds = sum(each.seconds for each in recent) + sum(each.seconds for each in running)
    return seconds / epochs if epochs and seconds else None


def seconds_left(run: Run, running: Collection[TrialProgress], slots: int) -> float | None:
    """Estimates the time until the search and its proof have ended."""
    if (pace := epoch_seconds(run, running)) is None:
        return None
    if run.staged:  # It fills whichever limit is nearer.
        left = run.budget * run.spec.epochs - run.spent - epochs_spent(run, running)
        return max(min(pace * left / slots, (run.time_limit or math.inf) - run.seconds_used(time.time())), 0)
    search, length = run.search, run.spec.epochs
    # Trials are not divisible: each one still to come goes to the slot that is free first.
    queues = sorted([run.length(each.trial) - each.epochs for each in running] + [0] * (slots - len(running)))
    rounds, extra = divmod(search.room // length, len(queues))
    longest = max(queue + length * (rounds + (place < extra)) for place, queue in enumerate(queues))
    return pace * (longest + math.ceil(search.proof_runs_to_start / slots) * run.spec.proof_epochs)
