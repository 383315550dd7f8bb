"""Pretrained networks behind one interface: RGB images on 0..1 in, feature maps out."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aro_detector.families.pretrained.description import Description
from aro_detector.families.pretrained.positions import freeze_positions
from aro_detector.families.yolo.models.backbones import Backbone

TOKEN_STRIDE = 16
DEPTH_SHARES = (0.25, 0.5, 0.75, 1.0)
"""Where a plain vision transformer's tokens are taken."""


class Encoder(Backbone):
    """A pretrained network, whose maps have `widths` channels at `strides`."""

    strides: list[int]
    mean: Tensor
    deviation: Tensor

    def __init__(self, body: Any, description: Description, widths: list[int], strides: list[int]) -> None:
        super().__init__()
        self.body, self.widths, self.strides = body, widths, strides
        self._library = description.library
        for name in ("mean", "deviation"):
            self.register_buffer(name, torch.tensor(getattr(description, name), dtype=torch.float32).view(3, 1, 1))
        self.train()

    def normalised(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation

    def train(self, mode: bool = True) -> Self:
        """Layers that would draw random numbers stay as they are in inference."""
        super().train(mode)
        for module in self.body.modules():
            # transformers' layers draw noise anywhere. Some of timm's keep stale tables in inference.
            if self._library == "transformers":
                module.training = mode and isinstance(module, nn.BatchNorm2d)
            elif "Drop" in type(module).__name__:
                module.training = False
        return self


class TokenEncoder(Encoder):
    """A plain vision transformer. Images are scaled so that its patches fall on `TOKEN_STRIDE`."""

    def __init__(self, body: Any, description: Description, width: int, depth: int, patch: int) -> None:
        super().__init__(body, description, [width] * len(DEPTH_SHARES), [TOKEN_STRIDE] * len(DEPTH_SHARES))
        self.depths = [max(1, round(share * depth)) for share in DEPTH_SHARES]
        self.patch = patch
        freeze_positions(body)

    def tokens(self, pixels: Tensor) -> list[Tensor]:
        """(images, tokens, width) after each of `depths` layers. The patches' tokens come last."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> list[Tensor]:
        rows, columns = (side // TOKEN_STRIDE for side in images.shape[2:])
        if self.patch != TOKEN_STRIDE:
            images = F.interpolate(images, (rows * self.patch, columns * self.patch), mode="bilinear")
        patches = (each[:, -rows * columns :] for each in self.tokens(self.normalised(images)))
        normed = (F.layer_norm(each, self.widths[:1]) for each in patches)
        return [_as_autocast(each).unflatten(1, (rows, columns)).permute(0, 3, 1, 2) for each in normed]


def _as_autocast(x: Tensor) -> Tensor:
    """In the type to which the next layer would cast it, which halves what is kept of a frozen backbone."""
    kind = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x
