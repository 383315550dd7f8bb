"""Joins what a staged search has seen and what it has left into its outlook."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from aro_cluster.search.staged.beliefs import Timing, score_belief, seconds_for, work_of
from aro_cluster.search.staged.choices import STRETCH, Outlook, all_regimes
from aro_cluster.search.staged.levers import Levers, Regime


class Seen(NamedTuple):
    """What the trainings so far have shown."""

    fitness: Sequence[tuple[Regime, float]] = ()
    timings: Sequence[Timing] = ()
    pending: Sequence[Regime] = ()
    failed: Sequence[Regime] = ()
    """Neither these are tried again, nor their networks at a larger size."""
    defaults: Regime | None = None
    tuning_gain: float = 0
    proofs: int = 0
    frozen_share: Callable[[int], float] | None = None
    """On hardware that keeps a frozen backbone's outputs, how often it runs in a training of some length."""


class Left(NamedTuple):
    """What a search may still spend."""

    epochs: float
    """Of the defaults."""
    seconds: float = math.inf
    slots: int = 1


def probe(levers: Levers, network: int) -> Regime:
    """A first trial, which is quick on any hardware and long enough to be timed."""
    return Regime(network, min(levers.networks[network].gflops), levers.shortest_trial)


def timed_work(levers: Levers, regimes: np.ndarray, seen: Seen) -> np.ndarray:
    """The work that the hardware really does."""
    share = seen.frozen_share
    return work_of(levers, regimes, share and {each: share(each) for each in np.unique(regimes[:, 2]).tolist()})


def outlook_of(levers: Levers, seen: Seen, left: Left) -> Outlook:
    """Under a time limit, there must be a timing. Without one, the outlook depends on no clock."""
    timed = math.isfinite(left.seconds)
    regimes = all_regimes(levers, STRETCH if timed else 1.0)
    load, wall = work_of(levers, regimes) / max(left.epochs, 1e-9), np.zeros(len(regimes))
    slots = left.slots if timed else 1
    if timed:
        work, on_cpu = timed_work(levers, regimes, seen), seen.frozen_share is not None
        wall = seconds_for(levers, seen.timings, regimes, work, on_cpu) / max(left.seconds, 1e-9)
        load = np.maximum(load, wall / slots)
    barred = np.zeros(len(regimes), bool)
    for network, size, _ in seen.failed:
        barred |= (regimes[:, 0] == network) & (regimes[:, 1] >= size)
    belief = score_belief(levers, seen.fitness, seen.pending)
    return Outlook(
        levers, regimes, belief, wall, load, slots, seen.defaults, ~barred, seen.tuning_gain, seen.proofs > 0
    )
