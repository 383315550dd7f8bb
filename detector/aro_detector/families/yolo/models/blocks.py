"""Convolutional blocks that the models share."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

Activation = Callable[[int], nn.Module]
"""Takes the number of channels."""


def silu(channels: int) -> nn.Module:
    return nn.SiLU()


def relu(channels: int) -> nn.Module:
    return nn.ReLU()


def linear(channels: int) -> nn.Module:
    return nn.Identity()


class Foldable(nn.Module):
    """A block with a cheaper equivalent for inference."""

    def folded(self) -> nn.Module:
        raise NotImplementedError


class Conv(Foldable):
    """Convolution, batch norm and activation. With `FReLU` it is the paper's CBF."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, act: Activation = silu, groups: int = 1
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(outputs, eps=1e-3)
        self.act = act(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.norm(self.conv(x)))

    def folded_conv(self) -> nn.Conv2d:
        return fuse_conv_bn_eval(self.conv, self.norm)

    @torch.no_grad()
    def folded_with(self, point: "Conv") -> nn.Conv2d:
        """This 3x3 convolution plus a 1x1 beside it."""
        conv, other = self.folded_conv(), point.folded_conv()
        assert conv.bias is not None and other.bias is not None
        conv.weight[:, :, 1:2, 1:2].add_(other.weight)
        conv.bias.add_(other.bias)
        return conv

    def folded(self) -> nn.Module:
        act = nn.SiLU(inplace=True) if isinstance(self.act, nn.SiLU) else self.act
        return nn.Sequential(self.folded_conv(), act)


class BatchFreeNorm(nn.GroupNorm):
    """Eq. 1 of the multiscale-lite paper, on groups of four channels. It cannot be folded."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels // 4, channels)

    def forward(self, x: Tensor) -> Tensor:
        # CUDA widens this to fp32 and returns it channels-first.
        return super().forward(x).to(x.dtype).contiguous(memory_format=torch.channels_last)


class FReLU(nn.Module):
    """Funnel activation (eqs. 6-7): the larger of a value and a learned function of its window."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.funnel = Conv(channels, channels, 3, act=linear, groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return torch.maximum(x, self.funnel(x))
        # The same value. The backward pass of `maximum` takes several times as long.
        return x + F.relu(self.funnel(x) - x)


class Focus(nn.Sequential):
    """Halves the resolution without loss, by moving each 2x2 patch into the channels."""

    def __init__(self, outputs: int, act: Activation) -> None:
        super().__init__(nn.PixelUnshuffle(2), Conv(12, outputs, 3, act=act))


class Bottleneck(nn.Module):
    def __init__(self, channels: int, shortcut: bool, batch_free: bool) -> None:
        super().__init__()
        wide: nn.Module = Conv(channels, channels, 3)
        if batch_free:
            wide = nn.Sequential(
                nn.Conv2d(channels, channels, 3, 1, 1, bias=False), BatchFreeNorm(channels), nn.SiLU()
            )
        self.body = nn.Sequential(Conv(channels, channels), wide)
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x) if self.shortcut else self.body(x)


class CrossStage(nn.Module):
    """Cross-stage partial block: half the width passes through `body`, half goes around it."""

    def __init__(self, inputs: int, outputs: int, body: nn.Module, act: Activation = silu) -> None:
        super().__init__()
        half = outputs // 2
        self.split = Conv(inputs, 2 * half, act=act)  # Both paths' 1x1 convolutions as one.
        self.body = body
        self.join = Conv(2 * half, outputs, act=act)

    def forward(self, x: Tensor) -> Tensor:
        through, around = self.split(x).chunk(2, 1)
        through = through.contiguous(memory_format=torch.channels_last)
        return self.join(torch.cat([self.body(through), around], 1))


class CSP(CrossStage):
    def __init__(
        self, inputs: int, outputs: int, depth: int, shortcut: bool = True, batch_free: bool = False
    ) -> None:
        super().__init__(
            inputs, outputs, nn.Sequential(*(Bottleneck(outputs // 2, shortcut, batch_free) for _ in range(depth)))
        )


class PoolPyramid(nn.Module):
    """Max pools of size 1, 5, 9 and 13 side by side. Each is the last one pooled again by 5."""

    def forward(self, x: Tensor) -> Tensor:
        pooled = [x]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        return torch.cat(pooled, 1)


class SPP(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(Conv(channels, channels // 2), PoolPyramid(), Conv(2 * channels, channels))


class SPPCSP(CrossStage):
    def __init__(self, channels: int, act: Activation) -> None:
        body = nn.Sequential(PoolPyramid(), Conv(2 * channels, channels // 2, act=act))
        super().__init__(channels, channels, body, act)


class RepConv(Foldable):
    """A 3x3, a 1x1 and, where the shape allows, an identity branch in training; one 3x3 convolution afterwards."""

    def __init__(self, inputs: int, outputs: int | None = None, stride: int = 1) -> None:
        super().__init__()
        outputs = outputs or inputs
        self.wide = Conv(inputs, outputs, 3, stride, linear)
        self.point = Conv(inputs, outputs, 1, stride, linear)
        self.identity = nn.BatchNorm2d(inputs, eps=1e-3) if (inputs, stride) == (outputs, 1) else None

    def forward(self, x: Tensor) -> Tensor:
        total = self.wide(x) + self.point(x)
        return F.silu(total if self.identity is None else total + self.identity(x))

    @torch.no_grad()
    def folded(self) -> nn.Module:
        conv = self.wide.folded_with(self.point)
        if norm := self.identity:
            assert conv.bias is not None and norm.running_var is not None and norm.running_mean is not None
            gain = norm.weight / (norm.running_var + norm.eps).sqrt()
            conv.weight[:, :, 1, 1] += gain.diag()
            conv.bias += norm.bias - gain * norm.running_mean
        return nn.Sequential(conv, nn.SiLU())


class SimAM(nn.Module):
    """Parameter-free attention (eqs. 11-14), with the variance over HW - 1 as its authors compute it."""

    def forward(self, x: Tensor) -> Tensor:
        deviation = (x - x.mean((2, 3), keepdim=True)).square()
        count = max(x.shape[2] * x.shape[3] - 1, 1)
        variance = deviation.sum((2, 3), keepdim=True, dtype=torch.float32) / count
        return x * torch.sigmoid(deviation / (4 * (variance + 1e-4)).to(deviation.dtype) + 0.5).to(x.dtype)


def for_padded_pool(x: Tensor) -> Tensor:
    """Make a pool's input channels-first, or older CUDA kernels get its gradient wrong (pytorch#188344)."""
    return x.contiguous() if x.requires_grad else x


def hashed_noise(seeds: Tensor, count: int) -> Tensor:
    """`count` uniform numbers for each uniform seed. Graphs that run side by side cannot share a generator."""
    x = (seeds[:, None] * 2**24).long() * 0x9E3779B1 + torch.arange(count, 2 * count, device=seeds.device)
    for _ in range(3):
        x = x & 0xFFFFFFFF
        x = (x ^ (x >> 16)) * 0x45D9F3B
    return ((x >> 8) & 0xFFFFFF) / 2**24


def drop_blocks(x: Tensor, rate: Tensor, seeds: Tensor, size: int = 3) -> Tensor:
    """DropBlock: zero about `rate` of each map in squares, and scale up the rest to make up for it."""
    batch, _, height, width = x.shape
    noise = hashed_noise(seeds, height * width).view(batch, 1, height, width)
    # A position survives when none of the size^2 around it is the centre of a block.
    centres = noise >= (1 - rate) ** (1 / size**2)
    keep = 1 - F.max_pool2d(centres.float(), size, 1, size // 2)
    return x * (keep / keep.mean().clamp(min=1e-3)).to(x.dtype)


def drop_channels(maps: Sequence[Tensor], rate: Tensor, seeds: Tensor) -> list[Tensor]:
    """Zero about `rate` of each image's channels, and scale up the rest to make up for it."""
    widths = [x.shape[1] for x in maps]
    gains = (hashed_noise(seeds, sum(widths)) >= rate) / (1 - rate)
    return [x * gain[..., None, None].to(x.dtype) for x, gain in zip(maps, gains.split(widths, 1), strict=True)]


def fold(module: nn.Module) -> None:
    """Replace each foldable block under `module`, which must be in eval mode."""
    for name, block in list(module.named_children()):
        if isinstance(block, Foldable):
            block = block.folded()
            setattr(module, name, block)
        fold(block)
