"""Bilinear sampling, as deformable attention does it, with a gradient that repeats on CUDA."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_BILINEAR = _ZERO_PADDING = 0


class OrderedSampling(torch.autograd.Function):
    """`grid_sample` with its defaults. Torch's own adds up the maps' gradient in no fixed order."""

    @staticmethod
    def forward(context: Any, maps: Tensor, grid: Tensor) -> Tensor:
        context.save_for_backward(maps, grid)
        return F.grid_sample(maps, grid, align_corners=False)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        maps, grid = context.saved_tensors
        _, of_grid = torch.ops.aten.grid_sampler_2d_backward(
            gradient, maps, grid, _BILINEAR, _ZERO_PADDING, False, [False, True]
        )
        return _spread(gradient, grid, maps.shape), of_grid


def _spread(gradient: Tensor, grid: Tensor, shape: torch.Size) -> Tensor:
    """Share each sample's gradient among the four places around it. On CUDA, `index_put_` sorts before it adds."""
    count, channels, height, width = shape
    x, y = (((grid[..., axis] + 1) * side - 1) / 2 for axis, side in enumerate((width, height)))
    first_row = height * torch.arange(count, device=grid.device)[:, None, None]
    total = gradient.new_zeros(count * height * width, channels)
    for column, row in itertools.product((x.floor(), x.floor() + 1), (y.floor(), y.floor() + 1)):
        inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        share = (1 - (x - column).abs()) * (1 - (y - row).abs()) * inside
        places = (first_row + row.long() % height) * width + column.long() % width
        total.index_put_((places,), gradient.permute(0, 2, 3, 1) * share[..., None], accumulate=True)
    return total.view(count, height, width, channels).permute(0, 3, 1, 2)
