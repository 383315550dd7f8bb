import math

import numpy as np
import pytest

from aro_cluster.search import moves
from aro_cluster.search.paper import paper_aro
from aro_cluster.search.search import Search
from aro_cluster.search.space import Parameter, Space

OWN, OTHER = np.array([[0.2, 0.5, 0.8]]), np.array([[0.6, 0.1, 0.4]])
LENGTH = math.e - math.exp(0.25)


class Scripted:
    """Draws whose effect can be worked out by hand. The first three give sin = 1, on axes 0 and 2."""

    def __init__(self, *uniforms):
        self._uniforms = iter([0.25, 0.5, [0.1, 0.9, 0.5], *uniforms])

    def random(self, shape):
        return np.full(shape, next(self._uniforms))

    def integers(self, count, size):
        return np.full(size, 2)

    def standard_normal(self, shape):
        return np.full(shape, -1.5)


@pytest.mark.parametrize(("draw", "jump"), [(0.06, 0), (0.04, -1.5)])
def test_detour_follows_equation_26(draw, jump):
    expected = np.array([[0.6 - 0.4 * LENGTH, 0.1, 0.4 + 0.4 * LENGTH]]) + jump
    np.testing.assert_allclose(moves.detour(OWN, OTHER, 0.5, Scripted(draw)), expected)


def test_hiding_follows_equations_36_to_38():
    burrow = 0.8 + 0.5 * -1.5 * 0.8
    expected = [[0.2 + LENGTH * (0.9 * 0.2 - 0.2), 0.5, 0.8 + LENGTH * (0.9 * burrow - 0.8)]]
    np.testing.assert_allclose(moves.hide(OWN, 0.5, Scripted(0.9)), expected)


@pytest.mark.parametrize("progress", [0, 0.5, 0.9])
def test_the_chance_of_a_detour_follows_equation_40(progress):
    share = (moves.energy(20_000, progress, np.random.default_rng(0)) > 1).mean()
    assert share == pytest.approx(math.exp(-1 / (4 * (1 - progress))), abs=0.01)


def test_every_axis_and_every_number_of_axes_is_as_likely():
    moved = moves.running_operator(np.zeros((20_000, 4)), 0.3, np.random.default_rng(0)) != 0
    np.testing.assert_allclose(np.bincount(moved.sum(1)) / 20_000, [0, 0.25, 0.25, 0.25, 0.25], atol=0.01)
    np.testing.assert_allclose(moved.mean(0), 2.5 / 4, atol=0.01)


def test_only_coordinates_outside_the_cube_are_redrawn():
    position = moves.redraw_outside(np.array([0.0, -0.1, 1.0, 7.0]), np.random.default_rng(0))
    assert position[[0, 2]].tolist() == [0, 1]
    assert ((position[[1, 3]] > 0) & (position[[1, 3]] < 1)).all()


def published_move(x, i, t, generations, rng):
    n, d = len(x), len(x[i])
    energy = 4 * (1 - t / generations) * math.log(1 / (1 - rng.random()))
    j = (i + rng.integers(1, n, 1)[0]) % n if energy > 1 else None
    length = (math.e - math.exp(((t - 1) / generations) ** 2)) * math.sin(2 * math.pi * rng.random())
    axes = math.ceil((1 - rng.random()) * d)
    r = length * (rng.random(d).argsort() < axes)
    if energy > 1:
        v = x[j] + r * (x[i] - x[j]) + round(0.5 * (0.05 + 1 - rng.random())) * rng.standard_normal()
    else:
        g = np.eye(d)[rng.integers(d, size=1)[0]]
        burrow = x[i] + (generations - t + 1) / generations * rng.standard_normal() * g * x[i]
        v = x[i] + r * (rng.random() * burrow - x[i])
    return np.where((v < 0) | (v > 1), rng.random(d), v).tolist()


def published_loop(fitness, d, n, generations, seed):
    """The paper's algorithm, plainly. It takes its random numbers in our order, and like us skips repeats."""
    x = [np.random.default_rng([seed, i]).random(d) for i in range(n)]
    tried = [each.tolist() for each in x]
    for t in range(1, generations + 1):
        for i in range(n):
            rng = np.random.default_rng([seed, len(tried)])
            while (v := published_move(x, i, t, generations, rng)) in tried:
                pass
            tried.append(v)
            if fitness(v) > fitness(x[i]):
                x[i] = np.array(v)
    return tried


@pytest.mark.parametrize("seed", range(3))
def test_one_worker_takes_every_step_of_the_published_loop(seed):
    def fitness(x):
        return -np.square(np.subtract(x, 0.7)).sum()

    space = Space(Parameter(f"x{axis}") for axis in range(8))
    search = Search(space, budget=5 * 13, population=5, seed=seed, strategy=paper_aro)
    while candidate := search.ask():
        search.start(candidate)
        search.tell(candidate.trial, fitness(candidate.position))
    np.testing.assert_allclose(search.history.positions(), published_loop(fitness, 8, 5, 12, seed))
