"""A timm network as the backbone."""

import difflib
from typing import Any

import torch
from torch import Tensor, nn

from aro_datasets.errors import AroError, import_extra
from aro_detector.families.yolo.models.backbones import Backbone
from aro_detector.families.yolo.models.blocks import for_padded_pool
from aro_detector.families.yolo.models.head import STRIDES

_HINT = "Choose a convolutional network, such as timm/resnet18.a1_in1k."


class TimmBackbone(Backbone):
    """A timm network's maps at strides 8, 16 and 32, with the input normalised as it expects."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, pretrained: bool = False) -> None:
        """Only `pretrained` reaches the model hub."""
        super().__init__()
        self.body = _create(name, pretrained)
        strides, widths = self.body.feature_info.reduction(), self.body.feature_info.channels()
        channels_first = str(getattr(self.body, "output_fmt", "NCHW")).endswith("NCHW")
        if not channels_first or not set(STRIDES) <= set(strides):
            raise AroError(f"{name} has no plain feature maps at strides 8, 16 and 32. {_HINT}")
        deepest = {stride: index for index, stride in enumerate(strides)}
        self.picked = [deepest[stride] for stride in STRIDES]
        self.widths = [widths[index] for index in self.picked]
        for module in self.body.modules():
            if isinstance(module, nn.AvgPool2d) and module.padding not in (0, (0, 0)):
                module.register_forward_pre_hook(lambda _, inputs: for_padded_pool(*inputs))
        for buffer, key in {"mean": "mean", "deviation": "std"}.items():
            self.register_buffer(buffer, torch.tensor(self.body.pretrained_cfg[key]).view(3, 1, 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.body((images - self.mean) / self.deviation)
        return [maps[index] for index in self.picked]


def _create(name: str, pretrained: bool) -> Any:
    timm = import_extra("timm", "timm", "--backbone")
    short = name.removeprefix("timm/")
    if not timm.is_model(short):
        nearest = difflib.get_close_matches(short, timm.list_pretrained(), n=1)
        raise AroError(
            f"timm has no model {short!r}. " + (f"Did you mean timm/{nearest[0]}?" if nearest else _HINT)
        )
    try:
        return timm.create_model(short, pretrained=pretrained, features_only=True)
    except Exception as error:  # The hub's client, the weights' reader and timm each raise their own.
        raise AroError(f"Could not load {name}: {error}") from error
