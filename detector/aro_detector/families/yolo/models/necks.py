"""Necks: they mix the backbone's three maps across scales."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aro_detector.families.yolo.models.backbones import upsample
from aro_detector.families.yolo.models.blocks import CSP, Conv, Foldable

OutputStage = Callable[[int, int, int], nn.Module]
"""Takes a level, counted from the finest, and the numbers of channels in and out."""


class Neck(nn.Module):
    widths: list[int]


class PANet(Neck):
    """One top-down and one bottom-up pass, joined by concatenation."""

    def __init__(
        self,
        inputs: Sequence[int],
        widths: Sequence[int],
        depth: int,
        output_stage: OutputStage | None = None,
        pool: Callable[[], nn.Module] | None = None,
    ) -> None:
        """By default its stages are CSP blocks, and it goes down by strided convolutions."""
        super().__init__()
        self.widths = fine, middle, coarse = list(widths)

        def plain(level: int, inputs: int, outputs: int) -> nn.Module:
            return CSP(inputs, outputs, depth, shortcut=False)

        def down(width: int) -> nn.Module:
            return pool() if pool else Conv(width, width, 3, 2)

        stage = output_stage or plain
        self.reduce5, self.merge4 = Conv(inputs[2], middle), plain(1, middle + inputs[1], middle)
        self.reduce4, self.out3 = Conv(middle, fine), stage(0, fine + inputs[0], fine)
        self.down3, self.out4 = down(fine), stage(1, 2 * fine, middle)
        self.down4, self.out5 = down(middle), stage(2, 2 * middle, coarse)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        top5 = self.reduce5(maps[2])
        top4 = self.reduce4(self.merge4(torch.cat([upsample(top5), maps[1]], 1)))
        p3 = self.out3(torch.cat([upsample(top4), maps[0]], 1))
        p4 = self.out4(torch.cat([self.down3(p3), top4], 1))
        return [p3, p4, self.out5(torch.cat([self.down4(p4), top5], 1))]


class WeightedSum(nn.Module):
    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.weights = nn.Parameter(weights, weights.requires_grad)

    def shares(self) -> Tensor:
        return self.weights

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        first, *rest = self.shares().unbind()
        total = first * maps[0]
        for weight, x in zip(rest, maps[1:], strict=True):
            total = total + weight * x if self.training else total.addcmul_(x, weight)
        return total


class WeightedFusion(WeightedSum, Foldable):
    """Fast normalised fusion (eq. 9)."""

    def __init__(self, inputs: int) -> None:
        super().__init__(torch.ones(inputs, requires_grad=True))

    def shares(self) -> Tensor:
        weights = F.relu(self.weights)
        return weights / (weights.sum() + 1e-4)

    def folded(self) -> nn.Module:
        return WeightedSum(self.shares()).eval()


class BiFPNLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.top4, self.out3, self.out4, self.out5 = (
            nn.Sequential(WeightedFusion(inputs), Conv(width, width, 3)) for inputs in (2, 2, 3, 2)
        )

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        in3, in4, in5 = maps
        top4 = self.top4([in4, upsample(in5)])
        p3 = self.out3([in3, upsample(top4)])
        p4 = self.out4([in4, top4, F.max_pool2d(p3, 2)])
        return [p3, p4, self.out5([in5, F.max_pool2d(p4, 2)])]


class BiFPN(Neck):
    """The weighted bidirectional pyramid, repeated."""

    def __init__(self, widths: Sequence[int], width: int, repeats: int = 3) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(Conv(inputs, width) for inputs in widths)
        self.layers = nn.Sequential(*(BiFPNLayer(width) for _ in range(repeats)))
        self.widths = [width] * len(widths)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return self.layers([lateral(x) for lateral, x in zip(self.laterals, maps, strict=True)])
