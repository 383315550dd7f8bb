"""Overlap measures. The first dimension of a box tensor is centre x, centre y, width, height."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_EPSILON = 1e-7


class _Overlap(NamedTuple):
    shared: Tensor
    iou: Tensor
    offset: Tensor
    """Between the centres, in x and y."""
    enclosing: Tensor
    """Width and height of the smallest box around both."""


def _overlap(a: Tensor, b: Tensor) -> _Overlap:
    offset = a[:2] - b[:2]
    mean_size = (a[2:] + b[2:]) / 2
    apart = torch.maximum(offset.abs(), (a[2:] - b[2:]).abs() / 2)
    shared_width, shared_height = (mean_size - apart).clamp(min=0)
    shared = shared_width * shared_height
    return _Overlap(shared, shared / (a[2] * a[3] + b[2] * b[3] - shared + _EPSILON), offset, mean_size + apart)


def intersection(a: Tensor, b: Tensor) -> Tensor:
    return _overlap(a, b).shared


def iou(a: Tensor, b: Tensor) -> Tensor:
    return _overlap(a, b).iou


def siou_loss(predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The loss of eqs. 16-22, and the plain IoU."""
    _, overlap, offset, enclosing = _overlap(predicted, target)
    # Eq. 16 is sin(2 alpha), which needs no arcsine and stays defined where the centres meet.
    angle = 2 * (offset[0] * offset[1]).abs() / (offset.square().sum(0) + 1e-4)
    distance = (1 - torch.exp((angle - 2) * (offset / (enclosing + _EPSILON)).square())).sum(0)
    mismatch = (predicted[2:] - target[2:]).abs() / torch.maximum(predicted[2:], target[2:])
    shape = (1 - torch.exp(-mismatch)).square().square().sum(0)
    return 1 - overlap + (distance + shape) / 2, overlap


def ciou_loss(predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Complete IoU, which the paper's SIoU replaces, and the plain IoU."""
    _, overlap, offset, enclosing = _overlap(predicted, target)
    aspect = (
        (torch.atan2(predicted[2], predicted[3] + _EPSILON) - torch.atan2(target[2], target[3])) * 2 / math.pi
    ) ** 2
    weight = (aspect / (1 - overlap + aspect + _EPSILON)).detach()
    distance = offset.square().sum(0) / (enclosing.square().sum(0) + _EPSILON)
    return 1 - overlap + distance + weight * aspect, overlap
