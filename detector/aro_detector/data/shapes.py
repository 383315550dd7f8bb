"""The height and width at which a split's images are trained on and validated."""

import math

import numpy as np

from aro_datasets.dataset.decoded import DecodedSplit
from aro_detector.data import MAX_STRIDE

Size = tuple[int, int]
"""Height and width, in pixels."""

_USUAL_SHARE = 0.6
"""Without such a majority samples stay square, since a rectangle would crop about every second image."""
_LEAST_SIDE, _LEAST_SHARE_OF_LONGER = 64, 1 / 4
"""The smallest image size, and room for a pasted object in each quarter."""


def usual_size(split: DecodedSplit, shape: str) -> Size:
    """The size of training samples. As a rectangle, it is the smallest that holds most of the images whole."""
    return _holding(split, shape, _USUAL_SHARE)


def covering_size(split: DecodedSplit, shape: str) -> Size:
    """The size that holds each of the images whole."""
    return _holding(split, shape, 1)


def _holding(split: DecodedSplit, shape: str, share: float) -> Size:
    imgsz = split.shape[1]
    if shape == "square":
        return imgsz, imgsz
    least = max(_LEAST_SIDE, _LEAST_SHARE_OF_LONGER * imgsz)
    sides = np.quantile(split.sizes, share, axis=0, method="inverted_cdf")
    width, height = (math.ceil(max(side, least) / MAX_STRIDE) * MAX_STRIDE for side in sides)
    return height, width
