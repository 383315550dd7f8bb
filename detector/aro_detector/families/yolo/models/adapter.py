"""From a plain vision transformer's tokens to maps at three strides."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aro_detector.families.yolo.models.blocks import CSP, Conv


class TokenPyramid(nn.Module):
    """Tokens say what is where to within a patch. A few convolutions of the image add the edges."""

    def __init__(self, token_widths: Sequence[int], width: int) -> None:
        super().__init__()
        self.widths = [width, 2 * width, 4 * width]
        self.mix = Conv(sum(token_widths), 4 * width)
        self.stem = nn.Sequential(
            Conv(3, width // 4, 3, 2),
            Conv(width // 4, width // 2, 3, 2),
            CSP(width // 2, width // 2, 1),
            Conv(width // 2, width, 3, 2),
            CSP(width, width, 1),
        )
        self.join = Conv(width + width // 2, width, 3)
        self.down = Conv(2 * width, 4 * width, 3, 2)

    def forward(self, images: Tensor, tokens: Sequence[Tensor]) -> list[Tensor]:
        middle, quarters = self.mix(torch.cat(list(tokens), 1)).chunk(2, 1)
        fine = self.join(torch.cat([self.stem(images), F.pixel_shuffle(quarters, 2)], 1))
        return [fine, middle, self.down(middle)]
