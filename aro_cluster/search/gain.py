"""How much better than the defaults a setting's fresh runs are, with Student's interval."""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import mean  # It is exact, and so cannot overflow.

from scipy.special import stdtrit

_WILD_NOISE = 30
"""A setting that is this many times noisier than two others says nothing of their noise."""


@dataclass(frozen=True)
class Gain:
    """A finalist's mean fitness less that of the defaults, with its interval."""

    finalist: int
    fitness: float
    defaults_fitness: float
    gain: float
    low: float | None
    high: float | None
    """Both are None where the scores did not change with the seed."""

    @property
    def is_shown(self) -> bool:
        return (self.gain if self.low is None else self.low) > 0


def gain_over(
    defaults: Sequence[float],
    finalist: int,
    scores: Sequence[float],
    error_rate: float,
    peers: Iterable[Sequence[float]] = (),
) -> Gain | None:
    """Compares a finalist's scores with the defaults'. Returns None if they are too few to measure the noise.

    The true gain lies below the interval at `error_rate`, and as often above. `peers` are other finalists' scores,
    which are pooled to measure the noise.
    """
    groups = [defaults, scores]
    if not (defaults and scores and _freedom(groups)):
        return None
    fitness, usual = float(mean(scores)), float(mean(defaults))
    gain = _finite(fitness - usual)
    if all(math.isclose(min(group), max(group)) for group in groups):
        return Gain(finalist, fitness, usual, 0.0 if math.isclose(fitness, usual) else gain, None, None)
    most = _WILD_NOISE * _noise(groups)
    groups += [peer for peer in peers if len(peer) > 1 and _noise([peer]) <= most]
    error = _noise(groups) * math.sqrt(1 / len(scores) + 1 / len(defaults))
    margin = error * float(stdtrit(_freedom(groups), 1 - error_rate))
    return Gain(finalist, fitness, usual, gain, _finite(gain - margin), _finite(gain + margin))


def _freedom(groups: Sequence[Sequence[float]]) -> int:
    return sum(len(group) - 1 for group in groups)


def _noise(groups: Sequence[Sequence[float]]) -> float:
    """The pooled standard deviation."""
    centres = zip(groups, map(mean, groups), strict=True)
    deviations = (score - centre for group, centre in centres for score in group)
    return math.hypot(*deviations) / math.sqrt(_freedom(groups))


def _finite(value: float) -> float:
    return min(max(value, -sys.float_info.max), sys.float_info.max)
