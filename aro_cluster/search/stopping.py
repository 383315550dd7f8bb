"""When a trial is judged, and whether it goes on."""

from collections.abc import Sequence

import numpy as np

from aro_cluster.search.history import History
from aro_cluster.search.surrogate import Surrogate

_CHECKPOINT_SHARES = (0.4, 0.7)
"""docs/search.md has the curves from which it was set."""
_FIRST_USEFUL_EPOCH = 3
_BENEFIT_OF_DOUBT = 2.0
"""Standard deviations."""


def checkpoints_for(epochs: int, shares: Sequence[float] = _CHECKPOINT_SHARES) -> tuple[int, ...]:
    marks = {round(share * epochs) for share in shares}
    return tuple(sorted(epoch for epoch in marks if _FIRST_USEFUL_EPOCH <= epoch < epochs))


def could_win(history: History, surrogate: Surrogate, row: int) -> bool:
    """Whether its forecast may match the best of the trials that got further, or have gone on from here.

    Where early scores have said little about final ones, the doubt stays large and more trials go on.
    """
    belief, positions = surrogate.belief(), history.positions()
    rivals = belief.reached + np.isin(np.arange(len(positions)), list(history.running)) > belief.reached[row]
    rivals[row] = False
    if not rivals.any():
        return True
    return bool(belief.optimistic(positions[[row]], _BENEFIT_OF_DOUBT) >= belief.expected(positions[rivals]).max())
