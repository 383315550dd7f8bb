"""Random linear maps, and what they do to boxes."""

from collections.abc import Mapping

import torch
from torch import Tensor


def affine(chances: Tensor, spreads: Tensor, hyper: Mapping[str, Tensor | float]) -> Tensor:
    """Make matrices that rotate, shear, zoom and flip. Each is (4, ...), row by row."""
    zoom = 1 + spreads[0] * hyper["scale"]
    angle = torch.deg2rad(spreads[1] * hyper["degrees"])
    shear_x, shear_y = torch.deg2rad(spreads[2:] * hyper["shear"]).tan()
    zoom_x = torch.where(chances[0] < hyper["fliplr"], -zoom, zoom)
    zoom_y = torch.where(chances[1] < hyper["flipud"], -zoom, zoom)
    cos, sin = angle.cos(), angle.sin()
    return torch.stack(
        [
            zoom_x * (cos + shear_x * sin),
            zoom_x * (shear_x * cos - sin),
            zoom_y * (shear_y * cos + sin),
            zoom_y * (cos - shear_y * sin),
        ]
    )


def transformed_size(matrix: Tensor, width: Tensor, height: Tensor) -> Tensor:
    """The size of a box after a linear map.

    It bounds the inscribed ellipse, since the corners would overgrow a rotated object.
    """
    a, b, c, d = matrix
    return torch.stack([torch.hypot(a * width, b * height), torch.hypot(c * width, d * height)])
