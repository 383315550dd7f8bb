"""The ShuffleNetV2 backbone of the small lite models."""

import torch
from torch import Tensor, nn

from aro_detector.families.yolo.models.backbones import Backbone
from aro_detector.families.yolo.models.blocks import BatchFreeNorm, Conv, Foldable, linear, relu

_STEM_WIDTH = 32
_STAGES = {120: 3, 232: 7, 464: 3}
"""Width, and the number of units after the one that halves the resolution."""


class RepDepthwise(Foldable):
    """Depthwise 3x3 and 1x1 branches, each with a batch norm; one depthwise 3x3 after training."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.wide = Conv(channels, channels, 3, stride, linear, groups=channels)
        self.point = Conv(channels, channels, 1, stride, linear, groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.wide(x) + self.point(x)

    def folded(self) -> nn.Module:
        return self.wide.folded_with(self.point)


class BareRepDepthwise(Foldable):
    """The same two branches without norms, for a batch-free norm to follow."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.wide = nn.Conv2d(channels, channels, 3, stride, 1, groups=channels, bias=False)
        self.point = nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return self.wide(x) + x[..., :: self.wide.stride[0], :: self.wide.stride[1]] * self.point[
            :, None, None
        ].to(x.dtype)

    @torch.no_grad()
    def folded(self) -> nn.Module:
        self.wide.weight[:, 0, 1, 1] += self.point
        return self.wide


def _depthwise(channels: int, stride: int, rep: bool, batch_free: bool) -> nn.Module:
    if not batch_free:
        return RepDepthwise(channels, stride) if rep else Conv(channels, channels, 3, stride, linear, channels)
    plain = nn.Conv2d(channels, channels, 3, stride, 1, groups=channels, bias=False)
    return nn.Sequential(BareRepDepthwise(channels, stride) if rep else plain, BatchFreeNorm(channels))


class ShuffleUnit(nn.Module):
    """At stride 1, half the channels pass untouched. At stride 2, both branches see all of them."""

    def __init__(self, inputs: int, outputs: int, stride: int, rep: bool, batch_free: bool) -> None:
        super().__init__()
        half = outputs // 2
        self.side = None
        if stride > 1:
            self.side = nn.Sequential(_depthwise(inputs, stride, rep, batch_free), Conv(inputs, half, act=relu))
        self.main = nn.Sequential(
            Conv(inputs if stride > 1 else half, half, act=relu),
            _depthwise(half, stride, rep, batch_free),
            Conv(half, half, act=relu),
        )

    def forward(self, x: Tensor) -> Tensor:
        side, x = x.chunk(2, 1) if self.side is None else (self.side(x), x)
        halves = side, self.main(x.contiguous(memory_format=torch.channels_last))
        # Interleaving the two is the channel shuffle. Done on the last axis, it leaves them channels-last.
        return torch.stack([half.permute(0, 2, 3, 1) for half in halves], -1).flatten(3).permute(0, 3, 1, 2)


class ShuffleBackbone(Backbone):
    def __init__(self, rep: bool, batch_free: bool) -> None:
        super().__init__()
        self.widths = list(_STAGES)
        self.stem = nn.Sequential(Conv(3, _STEM_WIDTH, 3, 2, relu), nn.MaxPool2d(3, 2, 1))
        self.stages = nn.ModuleList(
            nn.Sequential(
                ShuffleUnit(inputs, width, 2, rep, batch_free),
                *(ShuffleUnit(width, width, 1, rep, batch_free) for _ in range(units)),
            )
            for inputs, (width, units) in zip([_STEM_WIDTH, *_STAGES], _STAGES.items(), strict=False)
        )
