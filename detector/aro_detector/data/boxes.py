"""Overlap measures. The first dimension of a box tensor is centre x, centre y, width, height."""

from typing import NamedTuple

import torch
from torch import Tensor

EPSILON = 1e-7


class Overlap(NamedTuple):
    """How two boxes lie to each other."""

    shared: Tensor
    iou: Tensor
    offset: Tensor
    """Between the centres, in x and y."""
    enclosing: Tensor
    """Width and height of the smallest box around both."""


def overlap_of(a: Tensor, b: Tensor) -> Overlap:
    offset = a[:2] - b[:2]
    mean_size = (a[2:] + b[2:]) / 2
    apart = torch.maximum(offset.abs(), (a[2:] - b[2:]).abs() / 2)
    shared_width, shared_height = (mean_size - apart).clamp(min=0)
    shared = shared_width * shared_height
    return Overlap(shared, shared / (a[2] * a[3] + b[2] * b[3] - shared + EPSILON), offset, mean_size + apart)


def intersection(a: Tensor, b: Tensor) -> Tensor:
    return overlap_of(a, b).shared


def iou(a: Tensor, b: Tensor) -> Tensor:
    return overlap_of(a, b).iou
