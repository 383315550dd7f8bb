"""Guided ARO: a model rates many moves of the rabbits, and only the best one is trained."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from aro_cluster.search import moves
from aro_cluster.search.history import NO_RESULT, Candidate, Move, Proposal
from aro_cluster.search.paper import homes
from aro_cluster.search.space import Array
from aro_cluster.search.strategy import Situation

_OPENING_TRIALS = 9
_OPENING_REACH = 2.0
"""How far the first trials go from the defaults towards Sobol points, once divided by sqrt(dimensions)."""
_MOVES, _ROUNDS, _KEPT = 128, 4, 6
"""The moves rated in a round, the rounds, and the best points that the next round moves from."""
_OPTIMISM, _OPTIMISM_RANGE = 8.0, (1.5, 3.5)
"""Standard deviations added to a forecast, once divided by sqrt(dimensions): few trials cannot explore many."""
_HIDING_STEP = 0.15
_CLIP_CHANCE = 0.4
_CHOICE_CHANCE = 0.15

Mover = Callable[[Array, Array, float, Generator], tuple[Array, NDArray[np.bool_]]]


class _Point(NamedTuple):
    """A position that a rabbit has reached, by no or more moves from its best trial."""

    position: Array
    home: Candidate
    """That trial."""
    first_move: Move | None = None
    rating: float = NO_RESULT


def rabbit_moves(own: Array, other: Array, progress: float, rng: Generator) -> tuple[Array, NDArray[np.bool_]]:
    """Returns a new position for each row of `own`, and which of the moves are detours.

    Hiding adds a step, where the paper multiplies and so draws positions towards zero.
    """
    detours = moves.energy(len(own), progress, rng) > 1
    hidden = own + _HIDING_STEP * moves.running_operator(own, progress, rng) * rng.standard_normal(own.shape)
    return np.where(detours[:, None], moves.detour(own, other, progress, rng), hidden), detours


def guided_aro(situation: Situation, rng: Generator, mover: Mover = rabbit_moves) -> Iterator[Proposal]:
    """Moves the rabbits for several rounds, and proposes the points that they reach, the best rated first."""
    history = situation.history
    scored = {each.row for each in history.observations if each.score != NO_RESULT}
    if len(history.candidates) < max(_OPENING_TRIALS, situation.population) or len(scored) < 2:
        yield from _openings(situation, rng)
        return
    forecast = situation.surrogate.forecast(with_running=True)
    progress = situation.committed / situation.budget
    optimism = np.clip(_OPTIMISM / math.sqrt(len(history.space)), *_OPTIMISM_RANGE)

    def moves_from(points: list[_Point]) -> list[_Point]:
        places = np.array([point.position for point in points])
        own = rng.integers(len(points), size=_MOVES)
        moved, detours = mover(places[own], places[moves.others(own, len(points), rng)], progress, rng)
        moved = _within_bounds(moved, history.space.is_choice, rng)
        ratings = forecast.optimistic(moved, optimism, at_first_stage=True)
        starts = [points[index] for index in own]
        return [
            _Point(position, start.home, start.first_move or ("detour" if is_detour else "hide"), rating)
            for start, position, is_detour, rating in zip(starts, moved, detours, ratings, strict=True)
        ]

    positions = history.positions()
    rows = homes(history, np.where(forecast.reached < 0, NO_RESULT, forecast.expected(positions)))
    ranked = _best_first(moves_from([_Point(positions[row], history.candidates[row]) for row in rows]))
    for _ in range(_ROUNDS - 1):
        kept = ranked[:_KEPT]
        ranked = _best_first(kept + moves_from(kept))
    for point in ranked:
        assert point.first_move
        yield Proposal(point.position, point.first_move, point.home.rabbit, point.home.trial)


def _best_first(points: list[_Point]) -> list[_Point]:
    return [points[index] for index in np.argsort([-point.rating for point in points])]


def _openings(situation: Situation, rng: Generator) -> Iterator[Proposal]:
    """Proposes a step towards the next Sobol point, and after that uniform points without end."""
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
    """Brings positions back into the cube, and draws some choices again, since they have no order.

    Some moves stop at a bound, where optima often lie. The rest are reflected.
    """
    stops = rng.random((len(positions), 1)) < _CLIP_CHANCE
    inside = np.where(stops, positions.clip(0, 1), 1 - abs(positions % 2 - 1))
    return np.where(is_choice & (rng.random(inside.shape) < _CHOICE_CHANCE), rng.random(inside.shape), inside)
