"""Anchors fitted to a dataset's boxes."""

import warnings
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from aro_detector.data.loading import Labels
from aro_detector.families.yolo.models.head import ANCHORS_PER_LEVEL, STRIDES

_MAX_BOXES = 20_000
_ROUNDS = 50
_ZOOM_SPREAD = 0.25


@lru_cache(maxsize=1)
def anchors_for(labels: Labels) -> torch.Tensor:
    """Fit anchors to a training split, once for all the trials of a search."""
    corners = labels.boxes.numpy()
    return torch.from_numpy(fit_anchors(corners[:, 2:] - corners[:, :2]))


def fit_anchors(sizes: NDArray[np.float32]) -> NDArray[np.float32]:
    """k-means on log widths and heights, as (levels, anchors, 2) from small to large.

    The boxes are sampled with random zoom, as training will see them. That also keeps the anchors apart
    when there are few boxes, or all are alike. The seed is fixed: anchors depend on the data alone.
    """
    from scipy.cluster.vq import kmeans2  # Inference would pay for the import too.

    count = len(STRIDES) * ANCHORS_PER_LEVEL
    rng = np.random.default_rng(0)
    points = np.log(np.maximum(rng.choice(sizes, _MAX_BOXES), 2.0)) + rng.normal(0, _ZOOM_SPREAD, (_MAX_BOXES, 1))
    by_area = points[np.argsort(points.sum(1))]
    centres = np.array([part.mean(0) for part in np.array_split(by_area, count)])
    with warnings.catch_warnings(action="ignore"):  # It warns of an empty cluster, which keeps its centre.
        centres, _ = kmeans2(points, centres, _ROUNDS, minit="matrix")
    anchors: NDArray[np.float32] = np.exp(centres[np.argsort(centres.sum(1))]).astype(np.float32)
    return anchors.reshape(len(STRIDES), ANCHORS_PER_LEVEL, 2)
