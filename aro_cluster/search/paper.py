"""ARO as published. With one worker, the rabbits move in turn as in the paper's loop."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from aro_cluster.search import moves
from aro_cluster.search.history import NO_RESULT, History, Proposal
from aro_cluster.search.space import Array
from aro_cluster.search.strategy import Situation


def homes(history: History, merit: Array) -> Array:
    """Returns the row of each rabbit's best trial, the first of equals (eq. 39)."""
    order = np.argsort(-np.nan_to_num(merit, nan=NO_RESULT, neginf=NO_RESULT), kind="stable")
    return order[np.unique(history.rabbits()[order], return_index=True)[1]]


def paper_aro(situation: Situation, rng: Generator) -> Iterator[Proposal]:
    """Proposes moves of the rabbit whose turn it is."""
    history, population = situation.history, situation.population
    while len(history.candidates) < population:
        yield Proposal(rng.random(len(history.space)), "random", len(history.candidates))
    rabbits, rows = history.rabbits(), homes(history, history.scores()[:, -1])
    # No worker waits for a generation to end: an idle rabbit moves, and of those the one that has moved least.
    busy = np.bincount(rabbits[list(history.running)], minlength=population)
    rabbit = np.lexsort((np.bincount(rabbits), busy))[:1]
    generations = max(math.ceil(situation.budget / population) - 1, 1)
    generation = min(max(situation.committed // population, 1), generations)
    places, before = history.positions()[rows], (generation - 1) / generations
    parent = history.candidates[rows[rabbit[0]]].trial
    while True:
        detours = moves.energy(1, generation / generations, rng)[0] > 1
        if detours:
            moved = moves.detour(places[rabbit], places[moves.others(rabbit, population, rng)], before, rng)
        else:
            moved = moves.hide(places[rabbit], before, rng)
        yield Proposal(moves.redraw_outside(moved[0], rng), "detour" if detours else "hide", rabbit.item(), parent)
