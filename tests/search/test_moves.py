import math

import numpy as np
import pytest

from aro_cluster.search import moves

OWN, OTHER = np.array([0.2, 0.5, 0.8]), np.array([0.6, 0.1, 0.4])
LENGTH = math.e - math.exp(0.25)


class Scripted:
    """Draws whose effect can be worked out by hand. The first two give sin = 1, on axes 2 and 0."""

    def __init__(self, *uniforms):
        self._uniforms = iter([0.25, 0.5, *uniforms])

    def random(self):
        return next(self._uniforms)

    def permutation(self, count):
        return np.array([2, 0, 1])

    def integers(self, count):
        return 2

    def standard_normal(self):
        return -1.5


@pytest.mark.parametrize(("draw", "jump"), [(0.06, 0), (0.04, -1.5)])
def test_detour_follows_equation_26(draw, jump):
    expected = np.array([0.6 - 0.4 * LENGTH, 0.1, 0.4 + 0.4 * LENGTH]) + jump
    np.testing.assert_allclose(moves.detour(OWN, OTHER, 0.5, Scripted(draw)), expected)


def test_hiding_follows_equations_36_to_38():
    burrow = 0.8 + 0.5 * -1.5 * 0.8
    expected = [0.2 + LENGTH * (0.9 * 0.2 - 0.2), 0.5, 0.8 + LENGTH * (0.9 * burrow - 0.8)]
    np.testing.assert_allclose(moves.hide(OWN, 0.5, Scripted(0.9)), expected)


@pytest.mark.parametrize("progress", [0, 0.5, 0.9])
def test_the_chance_of_a_detour_follows_equation_40(progress):
    rng = np.random.default_rng(0)
    share = np.mean([moves.energy(progress, rng) > 1 for _ in range(20_000)])
    assert share == pytest.approx(math.exp(-1 / (4 * (1 - progress))), abs=0.01)


def test_only_coordinates_outside_the_cube_are_redrawn():
    position = moves.redraw_outside(np.array([0.0, -0.1, 1.0, 7.0]), np.random.default_rng(0))
    assert position[[0, 2]].tolist() == [0, 1]
    assert ((position[[1, 3]] > 0) & (position[[1, 3]] < 1)).all()
