"""Which image sizes to time, and how the others follow from them."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

_STEP = 4
"""A size is timed if it has this many times the work of the last that was."""
_SLOWEST_MS = 400
"""Slower sizes are timed only near the limit."""
_NEAR = 2
"""An estimate within this factor of the limit does not decide on which side a size is."""


def estimated_ms(size: int, timed: Mapping[int, float], gflops: Callable[[int], float]) -> float:
    """Linear in the work between timed sizes, and in proportion to it above them."""
    if size in timed:
        return timed[size]
    below = max((each for each in timed if each < size), default=min(timed))
    above = min((each for each in timed if each > size), default=None)
    if above is None:
        return timed[below] * gflops(size) / gflops(below)
    return float(np.interp(gflops(size), [gflops(below), gflops(above)], [timed[below], timed[above]]))


def next_to_time(
    sizes: Sequence[int], timed: Mapping[int, float], gflops: Callable[[int], float], limit_ms: float | None
) -> int | None:
    """The size whose time is needed next, if any."""
    if min(sizes) < min(timed, default=math.inf):
        return min(sizes)
    ms, limit = {size: estimated_ms(size, timed, gflops) for size in sorted(sizes)}, limit_ms or math.inf
    for size in ms:
        last = max(each for each in timed if each <= size)
        if gflops(size) >= _STEP * gflops(last) and ms[size] <= min(_SLOWEST_MS, limit):
            return size
    within, over = [size for size in ms if ms[size] <= limit], [size for size in ms if ms[size] > limit]
    undecided = (size for size in within[-1:] + over[:1] if limit / _NEAR < ms[size] < limit * _NEAR)
    return next((size for size in undecided if size not in timed), None)
