"""The range of fitness that the charts show."""

from collections.abc import Sequence

import numpy as np

from aro_cluster.run.replay import Run
from aro_cluster.search.space import Array

_HUGE = 1e3
"""A score is huge at this many times the size of the smaller scores, or of 1."""
_LARGEST_DRAWN = 1e300
"""Matplotlib overflows near the largest float."""
_EDGE = 0.15


class Scale:
    """Clips scores for drawing. Huge ones go to the edge, so that they do not flatten the others."""

    def __init__(self, run: Run) -> None:
        curves = [trial.curve for trial in run.ended.values() if trial.curve] or [[{"fitness": 0.0}]]
        scores = np.array([point["fitness"] for curve in curves for point in curve])
        last_sizes = np.abs([curve[-1]["fitness"] for curve in curves])
        usual = float(np.quantile(last_sizes, 0.1, method="lower"))
        on_scale = scores[abs(scores) <= _HUGE * max(usual, 1)].clip(-_LARGEST_DRAWN, _LARGEST_DRAWN)
        low, high = on_scale.min(), on_scale.max()
        margin = _EDGE * (high - low or abs(high) or 1)
        self._edges = low - margin, high + margin
        self.cuts = bool((self.drawn(scores) != scores).any())

    def drawn(self, scores: Sequence[float | None] | Array) -> Array:
        return np.array(scores, float).clip(*self._edges)
