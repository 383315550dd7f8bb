"""Losses between boxes. The first dimension of a box tensor is centre x, centre y, width, height."""

import math

import torch
from torch import Tensor

from aro_detector.data.boxes import EPSILON, overlap_of


def siou_loss(predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The loss of eqs. 16-22, and the plain IoU."""
    _, overlap, offset, enclosing = overlap_of(predicted, target)
    # Eq. 16 is sin(2 alpha), which needs no arcsine and stays defined where the centres meet.
    angle = 2 * (offset[0] * offset[1]).abs() / (offset.square().sum(0) + 1e-4)
    distance = (1 - torch.exp((angle - 2) * (offset / (enclosing + EPSILON)).square())).sum(0)
    mismatch = (predicted[2:] - target[2:]).abs() / torch.maximum(predicted[2:], target[2:])
    shape = (1 - torch.exp(-mismatch)).square().square().sum(0)
    return 1 - overlap + (distance + shape) / 2, overlap


def ciou_loss(predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Complete IoU, which the paper's SIoU replaces, and the plain IoU."""
    _, overlap, offset, enclosing = overlap_of(predicted, target)
    aspect = (
        (torch.atan2(predicted[2], predicted[3] + EPSILON) - torch.atan2(target[2], target[3])) * 2 / math.pi
    ) ** 2
    weight = (aspect / (1 - overlap + aspect + EPSILON)).detach()
    distance = offset.square().sum(0) / (enclosing.square().sum(0) + EPSILON)
    return 1 - overlap + distance + weight * aspect, overlap
