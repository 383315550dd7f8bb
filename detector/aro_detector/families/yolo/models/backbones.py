"""Backbones: an image in, feature maps at strides 8, 16 and 32 out."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from aro_detector.families.yolo.models.blocks import CSP, SPP, Activation, Conv, Focus, RepConv, silu


class Backbone(nn.Module):
    """A stem and stages, of which the last three give the maps."""

    widths: list[int]
    stem: nn.Module
    stages: nn.ModuleList

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[-3:]


class CSPBackbone(Backbone):
    """A stem to stride 2, four stages that each halve the resolution, and a pooling block."""

    def __init__(
        self, stem: nn.Module, widths: Sequence[int], depths: Sequence[int], act: Activation, pool: nn.Module
    ) -> None:
        super().__init__()
        self.widths, self.stem = list(widths[-3:]), stem
        self.stages = nn.ModuleList(
            nn.Sequential(Conv(inputs, outputs, 3, 2, act), CSP(outputs, outputs, depth))
            for inputs, outputs, depth in zip(widths[:-1], widths[1:], depths, strict=True)
        )
        self.pool = pool

    def forward(self, images: Tensor) -> list[Tensor]:
        *finer, coarsest = super().forward(images)
        return [*finer, self.pool(coarsest)]


class RepVGGBackbone(Backbone):
    """The RepVGG backbone of the large lite models."""

    def __init__(self, rep: bool, batch_free: bool) -> None:
        super().__init__()

        def down(width: int) -> nn.Module:
            return RepConv(width // 2, width, 2) if rep else Conv(width // 2, width, 3, 2)

        self.widths, self.stem = [128, 256, 512], Focus(32, silu)
        self.stages = nn.ModuleList(
            nn.Sequential(down(width), CSP(width, width, depth, True, batch_free))
            for width, depth in {64: 1, 128: 3, 256: 3}.items()
        )
        self.stages.append(nn.Sequential(down(512), SPP(512), CSP(512, 512, 1, False, batch_free)))


class AuxiliaryBackbone(nn.Module):
    """A second path from the image, for training only (programmable gradient information).

    Each of its levels also receives the main backbone's maps of that level and the coarser ones, so its
    loss reaches the main backbone without passing through the neck.
    """

    def __init__(self, main_widths: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        self.widths = list(widths)
        stem_width = widths[0] // 2
        self.stem = Conv(3, stem_width, 4, 4)
        self.downs = nn.ModuleList(
            Conv(inputs, outputs, 3, 2) for inputs, outputs in zip([stem_width, *widths[:-1]], widths, strict=True)
        )
        self.stages = nn.ModuleList(CSP(width, width, 1) for width in widths)
        self.projections = nn.ModuleList(
            nn.Conv2d(width, sum(widths[: level + 1]), 1) for level, width in enumerate(main_widths)
        )

    def forward(self, images: Tensor, main: Sequence[Tensor]) -> list[Tensor]:
        offered = [
            project(main[level]).split(self.widths[: level + 1], 1)
            for level, project in enumerate(self.projections)
        ]
        x, maps = self.stem(images), []
        for level, (down, stage) in enumerate(zip(self.downs, self.stages, strict=True)):
            x = down(x)
            received = offered[-1][level]
            for parts in reversed(offered[level:-1]):
                received = parts[level] + upsample(received)
            x = stage(x + received)
            maps.append(x)
        return maps


def upsample(x: Tensor) -> Tensor:
    # CUDA autocast widens this to fp32, and everything summed with it would follow.
    return F.interpolate(x, scale_factor=2.0, mode="nearest").to(x.dtype)
