"""What a family's network does for training and inference."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from aro_datasets.errors import AroError
from aro_detector.data.batch import Batch
from aro_detector.data.loading import Labels
from aro_detector.data.shapes import Size
from aro_detector.families.architecture import Architecture

Loss = Callable[[Batch, Mapping[str, Tensor], Tensor], Tensor]
"""Runs the network on a batch and gives its loss. It also takes the numeric hyperparameters, and the share of
the training that is done. Its randomness must come from `Batch.seeds`, or a resumed training would differ."""
DecodingValues = Mapping[str, Tensor | float]
"""A value for each of `Family.decoding`."""

_GLOBAL_GENERATOR = threading.Lock()


class ParameterGroups(NamedTuple):
    """The parameters that the optimizer treats specially. It trains all others that require a gradient too."""

    matrices: Sequence[Tensor]
    """The hidden linear maps, which Muon updates. They decay."""
    decayed: Sequence[Tensor]
    pretrained: Sequence[Tensor] = ()
    """They learn at `backbone_lr` times the rate."""


class Candidates(NamedTuple):
    """The likeliest pairs of a place and a class, best first. Each field ends in (images, candidates)."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    places: Tensor

    def at(self, indices: Tensor, scores: Tensor) -> "Candidates":
        """Some of each image's, with new scores."""
        boxes = self.boxes.gather(2, indices.expand(len(self.boxes), -1, -1))
        return Candidates(boxes, scores, self.labels.gather(1, indices), self.places.gather(1, indices))


class Decoder(nn.Module, ABC):
    """Turns a network's raw outputs into boxes, for images of one size."""

    def least_share(self, values: DecodingValues) -> float:
        """The share of a detection's score below which a candidate has no effect on it."""
        return 1.0

    @abstractmethod
    def scores(self, outputs: Tensor) -> Tensor:
        """(images, places, classes) on 0..1."""

    @abstractmethod
    def boxes(self, outputs: Tensor, places: Tensor | None = None) -> Tensor:
        """(4, images, places): centre and size in pixels, at all places or at those given for each image."""

    def select(
        self, candidates: Candidates, values: DecodingValues, most: int, one_class: bool, fixed_shape: bool
    ) -> Candidates:
        """Choose up to `most` detections, by default the best. Unused ones score zero.

        With `one_class`, an object keeps only its likeliest class. With `fixed_shape`, the work may be captured.
        """
        _, scores, _, places = candidates
        if one_class:
            order = torch.arange(places.shape[1], device=places.device).expand_as(places)
            first = places.new_full((len(places), int(places.max()) + 1), places.shape[1])
            scores = scores * (first.scatter_reduce_(1, places, order, "amin").gather(1, places) == order)
        scores, kept = scores.topk(min(most, scores.shape[1]), 1)
        return candidates.at(kept, scores)


class Detector(nn.Module, ABC):
    """A family's network."""

    max_gradient_norm: ClassVar[float] = 10.0
    """A longer gradient is scaled down to this."""

    @abstractmethod
    def forward(self, images: Tensor) -> Tensor:
        """Raw outputs (images, places, any length) in fp32, for RGB images on 0..1."""

    @abstractmethod
    def decoder(self, height: int, width: int) -> Decoder: ...

    @abstractmethod
    def training_loss(self, labels: Labels, size: Size, autocast: Callable[[], torch.autocast]) -> Loss:
        """Make the loss for a training split, on the network's device. It runs the network under `autocast`.

        `size` is the samples' height and width.
        """

    @abstractmethod
    def parameter_groups(self) -> ParameterGroups: ...

    @abstractmethod
    def fused(self) -> "Detector":
        """A copy for inference, which shares no weights with this one."""

    @abstractmethod
    def is_dataset_specific(self, name: str) -> bool:
        """Whether this entry of the state dict starts anew in a training on other classes."""

    def frozen_features(self, images: Tensor) -> list[Tensor]:
        """The work on the images that training cannot change, if any. Each tensor begins with the images."""
        return []

    def forward_from(self, images: Tensor, features: Sequence[Tensor]) -> Tensor:
        """`forward`, with the images' `frozen_features` at hand."""
        return self(images)

    def fit_to(self, labels: Labels) -> None:
        """Set whatever a new network takes from the training split's boxes."""

    def heat_maps(self, images: Tensor) -> Tensor:
        """Where the network looks: (images, height, width), with 1 at each image's hottest place."""
        raise AroError("This model has no heat maps. Leave out --heatmaps.")


def build_model(architecture: Architecture, class_count: int, seed: int = 0) -> Detector:
    """Make a network with random weights. It is on the CPU, so that a seed gives one start on every device."""
    with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return architecture.family.build(architecture, class_count)
