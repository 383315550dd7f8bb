"""The anchor-based head, and the meaning of its outputs."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

STRIDES = (8, 16, 32)
ANCHORS_PER_LEVEL = 3
OBJECTNESS = 4
"""A row of output is x, y, width, height, objectness, then a logit for each class."""

_OBJECT_PRIOR = 0.01


class Head(nn.Module):
    """Predicts a row for each anchor of each cell, at three strides."""

    def __init__(self, widths: Sequence[int], class_count: int, stem: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.row = OBJECTNESS + 1 + class_count
        self.stems = nn.ModuleList(stem(width) for width in widths)
        outputs = [nn.Conv2d(width, ANCHORS_PER_LEVEL * self.row, 1) for width in widths]
        for output in outputs:
            assert output.bias is not None
            # Start by predicting the anchors themselves, and almost no objects.
            nn.init.normal_(output.weight, std=0.01)
            bias = output.bias.detach().view(ANCHORS_PER_LEVEL, self.row).zero_()
            bias[:, OBJECTNESS] = math.log(_OBJECT_PRIOR / (1 - _OBJECT_PRIOR))
            bias[:, OBJECTNESS + 1 :] = -math.log(class_count)
        self.outputs = nn.ModuleList(outputs)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """(images, sites, row) in fp32. Sites are ordered by level, y, x, then anchor."""
        levels = [output(stem(x)) for stem, output, x in zip(self.stems, self.outputs, maps, strict=True)]
        return torch.cat(
            [level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, self.row) for level in levels], 1
        ).float()


def site_table(anchors: Tensor, height: int, width: int) -> Tensor:
    """(sites, 5): each site's cell centre x and y, anchor width and height, and stride, in pixels."""
    levels = []
    for stride, sizes in zip(STRIDES, anchors, strict=True):
        level = anchors.new_empty(height // stride, width // stride, ANCHORS_PER_LEVEL, 5)
        level[..., 0] = torch.arange(stride / 2, width, stride, device=anchors.device)[None, :, None]
        level[..., 1] = torch.arange(stride / 2, height, stride, device=anchors.device)[:, None, None]
        level[..., 2:4] = sizes
        level[..., 4].fill_(stride)
        levels.append(level.flatten(0, 2))
    return torch.cat(levels)


def decode_boxes(logits: Tensor, sites: Tensor) -> Tensor:
    """Centre and size in pixels: up to a stride from the cell's centre, and up to four times the anchor.

    The first dimension of each argument and of the result holds the coordinates.
    """
    doubled = 2 * logits.sigmoid()
    return torch.cat([sites[:2] + (doubled[:2] - 1) * sites[4], doubled[2:].square() * sites[2:4]])


def class_scores(outputs: Tensor) -> Tensor:
    """Each class's score: its geometric mean with the objectness, since both estimate the IoU."""
    roots = outputs[..., OBJECTNESS:].sigmoid().clamp(min=1e-30).sqrt()  # A root has no gradient at zero.
    return roots[..., :1] * roots[..., 1:]
