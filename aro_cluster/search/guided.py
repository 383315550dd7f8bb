"""Guided ARO: the rabbits think through many moves, and only the most promising is trained."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from aro_cluster.search import moves
from aro_cluster.search.history import NO_RESULT, Proposal
from aro_cluster.search.paper import homes
from aro_cluster.search.space import Array
from aro_cluster.search.strategy import Situation

_OPENING_TRIALS = 9
_OPENING_REACH = 2.0
"""Over the root of the dimensions: how far the openings go towards points spread over the whole space."""
_MOVES, _ROUNDS, _KEPT = 128, 4, 6
_OPTIMISM, _OPTIMISM_RANGE = 8.0, (1.5, 3.5)
"""Standard deviations, over the root of the dimensions: few trials cannot explore many axes."""
_HIDING_STEP = 0.15
_CLIP_CHANCE = 0.4
_CHOICE_CHANCE = 0.15

Mover = Callable[[Array, Array, float, Generator], tuple[Array, NDArray[np.bool_]]]


def rabbit_moves(own: Array, other: Array, progress: float, rng: Generator) -> tuple[Array, NDArray[np.bool_]]:
    """The new positions, and which are detours. Hiding adds a step: the paper's is drawn towards zero."""
    detours = moves.energy(len(own), progress, rng) > 1
    hidden = own + _HIDING_STEP * moves.running_operator(own, progress, rng) * rng.standard_normal(own.shape)
    return np.where(detours[:, None], moves.detour(own, other, progress, rng), hidden), detours


def guided_aro(situation: Situation, rng: Generator, mover: Mover = rabbit_moves) -> Iterator[Proposal]:
    history = situation.history
    results = {each.row for each in history.observations if each.score != NO_RESULT}
    if len(history.candidates) < max(_OPENING_TRIALS, situation.population) or len(results) < 2:
        yield from _openings(situation, rng)
    belief, positions = situation.surrogate.belief(with_running=True), history.positions()
    rows = homes(history, np.where(belief.reached < 0, NO_RESULT, belief.expected(positions)))
    progress = situation.committed / situation.budget
    optimism = np.clip(_OPTIMISM / math.sqrt(len(history.space)), *_OPTIMISM_RANGE)
    # A line of thought keeps the rabbit, the parent and the kind of move with which it began.
    places, detours, promise = positions[rows], np.empty(0, bool), np.empty(0)
    for thought in range(_ROUNDS):
        movers = rng.integers(len(places), size=_MOVES)
        moved, detoured = mover(places[movers], places[moves.others(movers, len(places), rng)], progress, rng)
        moved = _within_bounds(moved, history.space.is_choice, rng)
        kept = len(promise)
        places, rows = np.r_[places[:kept], moved], np.r_[rows[:kept], rows[movers]]
        detours = np.r_[detours, detours[movers] if kept else detoured]
        promise = np.r_[promise, belief.optimistic(moved, optimism, cheaply=True)]
        best = np.argsort(-promise)[: _KEPT if thought < _ROUNDS - 1 else None]
        places, rows, detours, promise = places[best], rows[best], detours[best], promise[best]
    for place, row, detoured in zip(places, rows, detours, strict=True):
        home = history.candidates[row]
        yield Proposal(place, "detour" if detoured else "hide", home.rabbit, home.trial)


def _openings(situation: Situation, rng: Generator) -> Iterator[Proposal]:
    """Without end: the next Sobol point, and then uniform ones."""
    from scipy.stats import qmc  # It takes half a second, which reading a run should not pay.

    history, number = situation.history, len(situation.history.candidates)
    origin, dimensions = situation.surrogate.origin, len(history.space)
    reach = np.where(
        history.space.is_choice | (history.origin is None), 1, min(_OPENING_REACH / math.sqrt(dimensions), 1)
    )
    target = qmc.Sobol(dimensions, rng=situation.seed).random_base2(number.bit_length())[number]
    while True:
        yield Proposal(origin + reach * (target - origin), "random", number % situation.population)
        reach, target = np.ones(dimensions), rng.random(dimensions)


def _within_bounds(positions: Array, is_choice: NDArray[np.bool_], rng: Generator) -> Array:
    """Some moves stop at a bound, where optima often lie, and the rest bounce off it. Choices have no order."""
    stops = rng.random((len(positions), 1)) < _CLIP_CHANCE
    inside = np.where(stops, positions.clip(0, 1), 1 - abs(positions % 2 - 1))
    return np.where(is_choice & (rng.random(inside.shape) < _CHOICE_CHANCE), rng.random(inside.shape), inside)
