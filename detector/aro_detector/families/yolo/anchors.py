"""Anchors fitted to a dataset's boxes."""

import numpy as np
from numpy.typing import NDArray

from aro_detector.families.yolo.models.head import ANCHORS_PER_LEVEL, STRIDES

_MAX_BOXES = 20_000
_ROUNDS = 50
_ZOOM_SPREAD = 0.25


def fit_anchors(sizes: NDArray[np.float32]) -> NDArray[np.float32]:
    """k-means on log widths and heights, as (levels, anchors, 2) from small to large.

    The boxes are sampled with random zoom, as training will see them. That also keeps the anchors apart
    when there are few boxes, or all are alike. The seed is fixed: anchors depend on the data alone.
    """
    count = len(STRIDES) * ANCHORS_PER_LEVEL
    rng = np.random.default_rng(0)
    points = np.log(np.maximum(rng.choice(sizes, _MAX_BOXES), 2.0)) + rng.normal(0, _ZOOM_SPREAD, (_MAX_BOXES, 1))
    by_area = points[np.argsort(points.sum(1))]
    centres = np.array([part.mean(0) for part in np.array_split(by_area, count)])
    for _ in range(_ROUNDS):
        nearest = ((centres**2).sum(1) - 2 * points @ centres.T).argmin(1)
        members = np.bincount(nearest, minlength=count)[:, None]
        sums = np.stack([np.bincount(nearest, axis, count) for axis in points.T], 1)
        centres = np.where(members > 0, sums / np.maximum(members, 1), centres)
    anchors: NDArray[np.float32] = np.exp(centres[np.argsort(centres.sum(1))]).astype(np.float32)
    return anchors.reshape(len(STRIDES), ANCHORS_PER_LEVEL, 2)
