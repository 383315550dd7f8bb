"""The moves of Artificial Rabbits Optimization in the unit cube, for a row of each rabbit at once.

Equation numbers are the WBi-YOLOSF paper's. `progress` runs from 0 to 1. Where the paper and the ARO authors'
code differ, we follow the code.
"""

import math

import numpy as np
from numpy.random import Generator

from aro_cluster.search.space import Array

_JUMP_CHANCE = 0.05


def energy(count: int, progress: float, rng: Generator) -> Array:
    """Draws each rabbit's energy (eq. 40). Above 1 it takes a detour, and otherwise it hides."""
    return 4 * (1 - progress) * -np.log1p(-rng.random(count))


def running_operator(own: Array, progress: float, rng: Generator) -> Array:
    """Draws one signed length for each rabbit, on a random number of random axes (eqs. 27-30)."""
    count, dimensions = own.shape
    length = (math.e - math.exp(progress**2)) * np.sin(2 * math.pi * rng.random((count, 1)))
    axes = np.ceil((1 - rng.random((count, 1))) * dimensions)
    return length * (rng.random(own.shape).argsort() < axes)


def detour(own: Array, other: Array, progress: float, rng: Generator) -> Array:
    """Eq. 26: forage near another rabbit."""
    candidate = other + running_operator(own, progress, rng) * (own - other)
    return candidate + (rng.random((len(own), 1)) < _JUMP_CHANCE) * rng.standard_normal((len(own), 1))


def hide(own: Array, progress: float, rng: Generator) -> Array:
    """Eqs. 32-38: head for a burrow that lies along one axis."""
    count, dimensions = own.shape
    operator, burrow = running_operator(own, progress, rng), own.copy()
    burrow[range(count), rng.integers(dimensions, size=count)] *= 1 + (1 - progress) * rng.standard_normal(count)
    return own + operator * (rng.random((count, 1)) * burrow - own)


def others(rabbits: Array, population: int, rng: Generator) -> Array:
    """Draws another rabbit for each of `rabbits`. One that is alone gets itself."""
    return (rabbits + rng.integers(1, max(population, 2), len(rabbits))) % population


def redraw_outside(position: Array, rng: Generator) -> Array:
    return np.where((position < 0) | (position > 1), rng.random(position.shape), position)
