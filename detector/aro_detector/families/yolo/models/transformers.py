"""The multiscale-lite paper's two transformer blocks, after the Lite Vision Transformer that it cites."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aro_detector.families.yolo.models.blocks import for_padded_pool

_HEAD_WIDTH = 16
_WINDOW = 9
_DILATIONS = (1, 3, 5)


class _Former(nn.Module):
    """Attention, then a two-layer perceptron, each after a layer norm and beside a residual link."""

    def __init__(self, width: int, attention: nn.Module) -> None:
        super().__init__()
        self.attention = nn.Sequential(ChannelNorm(width), attention, nn.Conv2d(width, width, 1))
        self.perceptron = nn.Sequential(
            ChannelNorm(width), nn.Conv2d(width, 2 * width, 1), nn.SiLU(), nn.Conv2d(2 * width, width, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.perceptron(x)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).to(x.dtype)


class ConvolutionalAttention(nn.Module):
    """Attention within 3x3 windows at stride 2. Its weights are predicted directly, without queries or keys."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // _HEAD_WIDTH
        self.similarity = nn.Conv2d(width, self.heads * _WINDOW**2, 1)
        # Each place in the window has a value projection of its own.
        self.values = nn.ModuleList(nn.Conv2d(width, width, 1, bias=False) for _ in range(_WINDOW))

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        padded = F.pad(x, (1, 0, 1, 0))
        places = [
            padded[..., down : down + height : 2, right : right + width : 2]
            for down in range(3)
            for right in range(3)
        ]
        # Both are (images, rows, columns, heads, ...).
        values = torch.stack(
            [self._by_head(value(place)) for value, place in zip(self.values, places, strict=True)], -2
        )
        logits = self._by_head(self.similarity(F.avg_pool2d(x, 2))).unflatten(-1, (_WINDOW, _WINDOW))
        mixed = (logits * _HEAD_WIDTH**-0.5).softmax(-1).to(values.dtype) @ values
        windows = mixed.permute(0, 3, 5, 4, 1, 2).flatten(4).flatten(1, 3)
        return F.fold(windows, (height, width), 3, padding=1, stride=2).contiguous(
            memory_format=torch.channels_last
        )

    def _by_head(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).unflatten(-1, (self.heads, -1))


class AtrousAttention(nn.Module):
    """Attention over the whole map (eqs. 5-6), with queries that see three scales (eq. 7)."""

    def __init__(self, width: int, reduction: int) -> None:
        super().__init__()
        self.heads, self.reduction = width // _HEAD_WIDTH, reduction
        self.query = nn.Conv2d(width, width, 1, bias=False)
        self.shared = nn.Conv2d(width, width, 3, groups=width, bias=False)
        self.key_and_value = nn.Conv2d(width, 2 * width, 1, bias=False)

    def queries(self, x: Tensor) -> Tensor:
        embedded = self.query(x)
        total = F.avg_pool2d(for_padded_pool(embedded), 3, 1, 1).contiguous(memory_format=torch.channels_last)
        for rate in _DILATIONS:
            total = total + F.silu(F.conv2d(embedded, self.shared.weight, None, 1, rate, rate, self.shared.groups))
        return total

    def forward(self, x: Tensor) -> Tensor:
        keys, values = self.key_and_value(F.avg_pool2d(x, self.reduction)).chunk(2, 1)
        queries, keys, values = (
            each.flatten(2).unflatten(1, (self.heads, -1)) for each in (self.queries(x), keys, values)
        )
        # Spelled out, because the fused kernels' gradients vary from run to run.
        weights = (queries.mT * _HEAD_WIDTH**-0.5 @ keys).softmax(-1).to(values.dtype)
        return (values @ weights.mT).reshape(x.shape).contiguous(memory_format=torch.channels_last)


class CSAFormer(_Former):
    def __init__(self, width: int) -> None:
        super().__init__(width, ConvolutionalAttention(width))


class AtrousFormer(_Former):
    def __init__(self, width: int, reduction: int) -> None:
        """Keys and values come from the map pooled by `reduction`."""
        super().__init__(width, AtrousAttention(width, reduction))
