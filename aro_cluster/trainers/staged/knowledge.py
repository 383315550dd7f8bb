"""What the table of real trainings says about detectors. `benchmarks/table/learn.py` writes the file."""

import math
from functools import cache
from pathlib import Path

import msgspec

from aro_cluster.search.staged.levers import Shortfall, Work

FILE = Path(__file__).with_name("knowledge.json")

_UNIT_BOX_PIXELS, _UNIT_EPOCHS, _UNIT_IMAGES = 24, 10, 300


class KnownNetwork(msgspec.Struct, frozen=True):
    model: str
    backbone: str
    shortfall: Shortfall
    work: Work
    """In seconds of one core."""


class Knowledge(msgspec.Struct, frozen=True):
    """The prior of a staged search, and where its tuning looks first."""

    networks: list[KnownNetwork]
    """The default comes first."""
    powers: tuple[float, float, float]
    seconds_per_gflop: float
    axes: list[str]
    """Hyperparameters, those that matter most first."""
    openings: list[dict[str, float]]
    """Moves from the recipe's values, each as a share of the range."""


@cache
def knowledge() -> Knowledge:
    return msgspec.json.decode(FILE.read_bytes(), type=Knowledge)


def unit_size(box_side: float) -> float:
    """The image size that stands for 1, where the usual box is this share of an image's longer side."""
    return _UNIT_BOX_PIXELS / box_side


def unit_length(images: int) -> float:
    """Likewise the epochs. More images need fewer, though not in proportion: there is more to learn from."""
    return _UNIT_EPOCHS * math.sqrt(_UNIT_IMAGES / images)
