"""Early stopping: the epochs at which a trial may be stopped, and the rule that decides."""

from collections.abc import Sequence

import numpy as np

from aro_cluster.search.history import History
from aro_cluster.search.surrogate import Surrogate

_STOP_SHARES = (0.4, 0.7)
"""Shares of a training at which it may be stopped. docs/method.md has the curves from which they were set."""
_FIRST_USEFUL_EPOCH = 3
_OPTIMISM = 2.0
"""Standard deviations added to a trial's forecast before it is compared with others."""


def stop_epochs_for(epochs: int, shares: Sequence[float] = _STOP_SHARES) -> tuple[int, ...]:
    """Returns the epochs at which a training of this length may be stopped."""
    rounded = {round(share * epochs) for share in shares}
    return tuple(sorted(epoch for epoch in rounded if _FIRST_USEFUL_EPOCH <= epoch < epochs))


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
