"""Scores between the table's rows. It shares no formula with the search's prior, which it is there to test."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import expit, logit

from table.rows import MOVED, Row, Setting

_LEAST_FITNESS = 0.002
_LIKELY_SIZES = np.array([1.0, 1.0, 0.3, 0.3, 0.1, 0.5, 0.5, 0.5, 0.5, 0.1, 1.5, 1.0])
"""The kernel's constants, as `_covariance` names them. The fit is drawn towards these."""


class _Inputs(NamedTuple):
    data: np.ndarray
    network: np.ndarray
    scale: np.ndarray
    """The logarithms of the image size, the epochs and the images."""
    moves: np.ndarray


class Surface:
    """A Gaussian process on the logit of the last fitness, over all datasets at once.

    Size and length have a common effect, and one for each dataset and network. Moves from the recipe have a common
    effect, and one for each dataset.
    """

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = [each for each in rows if each.setting.moves.keys() <= set(MOVED)]
        self._images = {each.setting.data: each.images for each in self.rows if not each.setting.images}
        self._inputs = self._inputs_of([each.setting for each in self.rows])
        self._targets = logit([max(each.final_fitness, _LEAST_FITNESS) for each in self.rows])
        start = np.zeros(len(_LIKELY_SIZES))
        found = minimize(self._loss, start, bounds=[(-3, 3)] * len(start), options={"ftol": 1e-6})
        self._sizes = _LIKELY_SIZES * np.exp(found.x)
        self._inverse = cho_solve(self._factor(self._sizes), np.eye(len(self.rows)))
        self._weights = self._inverse @ self._targets

    def fitness(self, settings: Sequence[Setting]) -> np.ndarray:
        return expit(_covariance(self._inputs_of(settings), self._inputs, self._sizes) @ self._weights)

    def left_out(self) -> np.ndarray:
        """Each row's fitness, as forecast from the others (Rasmussen and Williams, eq. 5.12)."""
        return expit(self._targets - self._weights / self._inverse.diagonal())

    def course(self, setting: Setting, shares: np.ndarray) -> np.ndarray:
        """The nearest recorded training's fitness at these shares of its length, as shares of its last."""
        own, known = self._inputs_of([setting]), self._inputs
        gaps = cdist(np.c_[own.scale, own.moves], np.c_[known.scale, known.moves])[0]
        gaps += (known.data != own.data) + (known.network != own.network) / 2
        usable = [each.final_fitness > _LEAST_FITNESS for each in self.rows]
        curve = np.r_[0, self.rows[np.where(usable, gaps, np.inf).argmin()].fitness]
        return np.interp(shares, np.linspace(0, 1, len(curve)), curve / curve[-1])

    def _inputs_of(self, settings: Sequence[Setting]) -> _Inputs:
        scale = [(each.imgsz, each.epochs, each.images or self._images[each.data]) for each in settings]
        return _Inputs(
            np.array([each.data for each in settings]),
            np.array([" ".join(each.network) for each in settings]),
            np.log(np.array(scale) / (192, 15, 300)),
            np.array([[each.moves.get(name, 0) for name in MOVED] for each in settings]),
        )

    def _factor(self, sizes: np.ndarray) -> tuple:
        noise = sizes[-3] ** 2 * np.eye(len(self.rows))
        return cho_factor(_covariance(self._inputs, self._inputs, sizes) + noise)

    def _loss(self, deviations: np.ndarray) -> float:
        factor = self._factor(_LIKELY_SIZES * np.exp(deviations))
        misfit = self._targets @ cho_solve(factor, self._targets) + deviations @ deviations
        return misfit / 2 + np.log(factor[0].diagonal()).sum()


def _covariance(a: _Inputs, b: _Inputs, sizes: np.ndarray) -> np.ndarray:
    level, common, of_data, of_network, of_both, slope, fall, moved, moved_on_data, _, reach, width = sizes**2
    data, network = a.data[:, None] == b.data, a.network[:, None] == b.network
    smooth = np.exp(-cdist(a.scale, b.scale, "sqeuclidean") / (2 * reach))
    of_scale = (common + of_data * data + of_network * network + of_both * data * network) * smooth
    far_a, far_b = (a.moves**2).sum(1), (b.moves**2).sum(1)
    # Less its value at the recipe, where a move's effect is zero.
    near_a, near_b = np.exp(-far_a / (2 * width))[:, None], np.exp(-far_b / (2 * width))
    near = np.exp(-cdist(a.moves, b.moves, "sqeuclidean") / (2 * width)) - near_a - near_b + 1
    of_moves = (moved + moved_on_data * data) * near + fall * np.outer(far_a, far_b)
    return level * (1 + data) + slope * a.scale @ b.scale.T + of_scale + of_moves
