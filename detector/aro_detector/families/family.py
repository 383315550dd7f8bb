"""What a family of detectors declares. Neither this module nor a family's declaration imports torch."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from aro_detector.families.hyperparameter import Hyperparameter

if TYPE_CHECKING:
    from torch import Tensor

    from aro_detector.families.architecture import Architecture, Origin
    from aro_detector.families.detector import Detector

PRETRAINED, FROZEN = "pretrained", "frozen"
"""The part that a model with a pretrained backbone has besides, as that is trained or not."""


class Family(ABC):
    """Names a family's models and hyperparameters, and builds its networks."""

    model_names: tuple[str, ...]
    hyperparameters: tuple[Hyperparameter, ...] = ()
    """Those of its network and loss. One with the name of a common hyperparameter replaces that."""
    decoding: tuple[Hyperparameter, ...] = ()
    """The numbers that `Decoder.select` takes. Weights files and ONNX metadata keep them under their names."""
    capturable = False
    """Whether its step and validation have fixed shapes and never wait for the device, as graphs need."""
    checked_as: str | None = None
    """The model on which the self-check tries a device, if rounding alone sends its own trainings apart."""
    is_pretrained = False
    """Whether its models are pretrained as a whole, so that `--backbone` cannot replace a part of them."""
    onnx_outputs = "boxes and scores"
    """What an ONNX model gives, in words for the user."""

    def has_model(self, model: str) -> bool:
        return model in self.model_names

    def parts(self, model: str) -> tuple[str, ...]:
        """What `--without` can switch off in a model."""
        return ()

    def relative_cost(self, model: str) -> float:
        """The time of a model's step, with the smallest models at 1. It decides whether to compile."""
        return 1

    @abstractmethod
    def build(self, architecture: "Architecture", class_count: int) -> "Detector":
        """Make a network with random weights. Call it through `build_model`, which seeds it."""

    def download(
        self, architecture: "Architecture", revision: str | None
    ) -> "tuple[Origin, dict[str, Tensor]] | None":
        """Read the pretrained part of the state dict, if there is one. `revision` is an earlier origin's."""
        return None
