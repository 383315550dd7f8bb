"""What the self-check asks of its process, and what it gets back. This module does not import torch."""

from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from aro_detector.config.modes import Mode
from aro_detector.families.architecture import Architecture

Figures = dict[str, NDArray[np.float64]]
"""What a probe's training gave, by the names in `agreement.TOLERANCES`."""


class Probe(msgspec.Struct, frozen=True):
    """A short training and its validation."""

    device: str
    architecture: Architecture
    mode: Mode
    packed: bool = False
    """Whether another training runs beside it."""


class Failure(NamedTuple):
    cause: str
    out_of_memory: bool = False
