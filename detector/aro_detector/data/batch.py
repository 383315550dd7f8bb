"""What augmentation gives the model and the loss."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """Images and their boxes. The boxes lie in one list of fixed length, in which `valid` marks the real ones."""

    images: Tensor
    boxes: Tensor
    """(4, capacity): centre x, centre y, width, height."""
    labels: Tensor
    image_index: Tensor
    valid: Tensor
    seeds: Tensor
    """A uniform number for each image, for the model's own randomness."""
    features: Sequence[Tensor] = ()
    """The model's `frozen_features` of the images, if they were kept."""
