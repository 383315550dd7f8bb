"""A detector is a backbone, a neck and a head, with the anchors that give its outputs meaning."""

import copy

import torch
from torch import Tensor, nn

from aro_detector.families.yolo.models.blocks import drop_blocks, fold
from aro_detector.families.yolo.models.head import ANCHORS_PER_LEVEL, STRIDES


class Detector(nn.Module):
    anchors: Tensor
    """(levels, anchors, 2): width and height in pixels."""

    def __init__(
        self,
        backbone: nn.Module,
        neck: nn.Module,
        head: nn.Module,
        auxiliary: tuple[nn.Module, nn.Module] | None = None,
        attention: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.backbone, self.neck, self.head = backbone, neck, head
        self.attention = attention or nn.Identity()
        self.aux_backbone = auxiliary[0] if auxiliary else None
        self.aux_head = auxiliary[1] if auxiliary else None
        self.register_buffer("anchors", torch.ones(len(STRIDES), ANCHORS_PER_LEVEL, 2))

    def forward(self, images: Tensor) -> Tensor:
        """Raw outputs for RGB images on 0..1."""
        return self.head(self.mixed(self.backbone(images)))

    def mixed(self, maps: list[Tensor]) -> list[Tensor]:
        """What the head sees of the backbone's maps."""
        return [self.attention(x) for x in self.neck(maps)]

    def training_outputs(
        self, images: Tensor, drop_rate: Tensor | None, seeds: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The main head's raw outputs, and the auxiliary head's where there is one."""
        maps = self.backbone(images)
        auxiliary = None
        if self.aux_backbone is not None and self.aux_head is not None:
            auxiliary = self.aux_head(self.aux_backbone(images, maps))
        if drop_rate is not None:
            maps = [drop_blocks(x, drop_rate, seeds) for x in maps]
        return self.head(self.mixed(maps)), auxiliary

    def fused(self) -> "Detector":
        """A copy for inference: no auxiliary branch, and norms and RepConv branches folded into convolutions."""
        # Left alone, deepcopy would copy the whole flat buffer that the statistics lie in.
        statistics = {id(buffer): buffer.clone() for buffer in self.buffers()}
        parts = copy.deepcopy((self.backbone, self.neck, self.head), statistics)
        model = Detector(*parts, attention=self.attention).eval().requires_grad_(False)
        model.anchors = self.anchors.clone()
        fold(model)
        return model.channels_last()

    def channels_last(self) -> "Detector":
        self.to(memory_format=torch.channels_last)
        return self
