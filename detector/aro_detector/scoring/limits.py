"""How many boxes of an image are kept and scored. This module does not import torch."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from aro_datasets.schema import Annotation


class Limits(NamedTuple):
    """The most boxes of one image at each stage of scoring."""

    candidates: int
    """Before the model's decoder selects among them."""
    detections: int
    """After it."""
    scored: int
    """Of each class: COCO's maxDets."""


ORDINARY = Limits(2048, 300, 100)


def limits_for(annotations: Iterable[Annotation]) -> Limits:
    """The ordinary limits, or more where the fullest image needs it, with room for duplicates and false alarms."""
    objects = of_one_class = 0
    for each in annotations:
        if len(each.labels) > of_one_class:
            objects = max(objects, len(each.labels))
            of_one_class = max(of_one_class, int(np.bincount(each.labels).max()))
    # A model may predict each object at up to ten places.
    needed = Limits(20 * objects, 2 * objects, math.ceil(1.5 * of_one_class))
    return Limits(*map(max, ORDINARY, needed))
