"""What augmentation gives the model and the loss."""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """Boxes lie in one list for the whole batch. Its length is fixed, and `valid` marks the real ones."""

    images: Tensor
    boxes: Tensor
    """(4, capacity): centre x, centre y, width, height."""
    labels: Tensor
    image_index: Tensor
    valid: Tensor
    seeds: Tensor
    """A uniform number for each image, for the model's own randomness."""
