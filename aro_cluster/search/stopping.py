"""Early stopping: the epochs at which a trial may be stopped, and the rule that decides."""

import math
from collections.abc import Sequence

import numpy as np

from aro_cluster.search.history import History
from aro_cluster.search.space import Array
from aro_cluster.search.surrogate import Surrogate

_STOP_SHARES = (0.4, 0.7)
"""Shares of a training at which it may be stopped. docs/method.md has the curves from which they were set."""
_FIRST_USEFUL_EPOCH = 3
_OPTIMISM = 2.0
"""Standard deviations added to a trial's forecast before it is compared with others."""
_LEAST_CORRELATION = 0.5
_BEYOND_CHANCE = 1.645
"""Standard errors by which unrelated ranks correlate one time in twenty."""


def stop_epochs_for(epochs: int, shares: Sequence[float] = _STOP_SHARES) -> tuple[int, ...]:
    """Returns the epochs at which a training of this length may be stopped."""
    rounded = {round(share * epochs) for share in shares}
    return tuple(sorted(epoch for epoch in rounded if _FIRST_USEFUL_EPOCH <= epoch < epochs))


def ranks_trials(history: History, stage: int) -> bool:
    """Whether this search's complete trials show that scores at this stage rank the final ones."""
    pairs = history.scores()[:, [stage, -1]]
    pairs = pairs[np.isfinite(pairs).all(1)]
    if len(pairs) < 2:
        return False
    early, final = map(_centred_ranks, pairs.T)
    needed = max(_LEAST_CORRELATION, _BEYOND_CHANCE / math.sqrt(len(pairs) - 1))
    return bool(early @ final > needed * np.linalg.norm(early) * np.linalg.norm(final))  # Spearman's correlation.


def _centred_ranks(scores: Array) -> Array:
    """Equal scores share the mean of their ranks."""
    order = np.sort(scores)
    return (np.searchsorted(order, scores, "left") + np.searchsorted(order, scores, "right") - len(scores)) / 2


def could_win(history: History, surrogate: Surrogate, row: int) -> bool:
    """Whether the trial's forecast may match the best of those that got further, or have gone on from here.

    Where early scores have said little about final ones, the forecast stays uncertain and more trials go on.
    """
    forecast, positions = surrogate.forecast(), history.positions()
    rivals = forecast.reached + np.isin(np.arange(len(positions)), list(history.running)) > forecast.reached[row]
    rivals[row] = False
    if not rivals.any():
        return True
    return bool(forecast.optimistic(positions[[row]], _OPTIMISM) >= forecast.expected(positions[rivals]).max())
