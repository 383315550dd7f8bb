"""The moves of Artificial Rabbits Optimization, in the unit cube.

Equation numbers are the WBi-YOLOSF paper's. `progress` runs from 0 to 1 and stands for its t / T, since
an asynchronous search has no generations. Where the paper and the ARO authors' code differ, we follow the code.
"""

import math

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Position = NDArray[np.float64]

_JUMP_CHANCE = 0.05


def energy(progress: float, rng: Generator) -> float:
    """Eq. 40. Above 1 a rabbit takes a detour, and otherwise it hides."""
    return 4 * (1 - progress) * -math.log(1 - rng.random())


def running_operator(dimensions: int, progress: float, rng: Generator) -> Position:
    """Eqs. 27-30: one signed length, on a random number of random axes."""
    length = (math.e - math.exp(progress**2)) * math.sin(2 * math.pi * rng.random())
    axes = rng.permutation(dimensions)[: math.ceil((1 - rng.random()) * dimensions)]
    operator = np.zeros(dimensions)
    operator[axes] = length
    return operator


def detour(own: Position, other: Position, progress: float, rng: Generator) -> Position:
    """Eq. 26: forage near another rabbit."""
    candidate = other + running_operator(len(own), progress, rng) * (own - other)
    return candidate + rng.standard_normal() if rng.random() < _JUMP_CHANCE else candidate


def hide(own: Position, progress: float, rng: Generator) -> Position:
    """Eqs. 32-38: head for a burrow that lies along one axis."""
    operator = running_operator(len(own), progress, rng)
    burrow = own.copy()
    burrow[rng.integers(len(own))] *= 1 + (1 - progress) * rng.standard_normal()
    return own + operator * (rng.random() * burrow - own)


def redraw_outside(position: Position, rng: Generator) -> Position:
    return np.where((position < 0) | (position > 1), rng.random(len(position)), position)
