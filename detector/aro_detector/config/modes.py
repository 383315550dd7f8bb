"""The ways in which a device can run the training step. This module does not import torch."""

import msgspec

from aro_detector.config.settings import Precision


class Mode(msgspec.Struct, frozen=True):
    """A precision, and whether the step is replayed as a CUDA graph and compiled."""

    precision: Precision
    graphs: bool = False
    compiled: bool = False

    @property
    def name(self) -> str:
        if self.compiled:
            return "compiled with graphs" if self.graphs else "compiled"
        return "graphs" if self.graphs else "eager in fp32" if self.precision == "fp32" else "eager"
