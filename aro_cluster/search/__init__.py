"""The search itself, as ask and tell. It does no I/O and knows nothing of Ray or detectors."""

from typing import Literal

DEFAULT_POPULATION = 6

StrategyName = Literal["aro", "aro-paper", "random", "tpe"]
