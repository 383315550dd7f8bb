"""The generalised FPN of the multiscale-lite paper."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aro_detector.families.yolo.models.blocks import CSP, Conv
from aro_detector.families.yolo.models.necks import Neck, OutputStage, WeightedFusion

_LAYERS = 4
"""The fewest with which a node has three links at its own scale, as in the paper."""


def log2n_links(layer: int) -> list[int]:
    """The layers 1, 2, 4, ... before this one. Layer 0 is the backbone."""
    return [layer - 2**power for power in range(layer.bit_length())]


class SoftPool(nn.Module):
    """Eq. 9: each 2x2 window's mean, weighted by HardSwish + 1."""

    def forward(self, x: Tensor) -> Tensor:
        weights = F.hardswish(x) + 1
        # No weight is below 0.625, so the equation's epsilon has nothing to guard.
        return F.avg_pool2d(weights * x, 2) / F.avg_pool2d(weights, 2)


def bilinear_upsample(x: Tensor) -> Tensor:
    """`F.interpolate` by two, whose own gradient on CUDA varies from run to run."""
    x = x.permute(0, 2, 3, 1)
    for axis in (1, 2):
        size = x.shape[axis]
        padded = torch.cat([x.narrow(axis, 0, 1), x, x.narrow(axis, size - 1, 1)], axis)
        halves = [torch.add(0.75 * x, padded.narrow(axis, start, size), alpha=0.25) for start in (0, 2)]
        x = torch.stack(halves, axis + 1).flatten(axis, axis + 1)
    return x.permute(0, 3, 1, 2)


class GeneralisedFPN(Neck):
    """A node fuses earlier layers at its own scale, the last layer at both neighbouring scales, and its own
    layer at the next finer one."""

    def __init__(
        self, inputs: Sequence[int], width: int, depth: int, output_stage: OutputStage, pool: nn.Module
    ) -> None:
        super().__init__()
        self.widths, self.pool = [width] * len(inputs), pool
        self.laterals = nn.ModuleList(Conv(each, width) for each in inputs)
        self.nodes = nn.ModuleList(
            nn.Sequential(
                WeightedFusion(len(log2n_links(layer)) + 2 * (level > 0) + (level < len(inputs) - 1)),
                output_stage(level, width, width)
                if layer == _LAYERS
                else CSP(width, width, depth, shortcut=False),
            )
            for layer in range(1, _LAYERS + 1)
            for level in range(len(inputs))
        )

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        layers = [[lateral(x) for lateral, x in zip(self.laterals, maps, strict=True)]]
        nodes = iter(self.nodes)
        for layer in range(1, _LAYERS + 1):
            last = layers[-1]
            current: list[Tensor] = []
            for level in range(len(maps)):
                inputs = [layers[earlier][level] for earlier in log2n_links(layer)]
                inputs += [self.pool(last[level - 1]), self.pool(current[-1])] if level else []
                inputs += [bilinear_upsample(coarser) for coarser in last[level + 1 : level + 2]]
                current.append(next(nodes)(inputs))
            layers.append(current)
        return layers[-1]
