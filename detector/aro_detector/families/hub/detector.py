"""One of transformers' detectors behind our interface."""

import copy
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aro_datasets.images import GREY
from aro_detector.data.batch import Batch
from aro_detector.data.loading import Labels
from aro_detector.data.shapes import Size
from aro_detector.families.detector import Decoder, Detector, Loss, ParameterGroups
from aro_detector.families.hub.canvas import canvas_size
from aro_detector.families.hub.precision import autocast_only
from aro_detector.families.hub.repeatable import Repeatable
from aro_detector.families.pretrained.description import Description
from aro_detector.families.pretrained.positions import freeze_positions

_CLASS_LAYERS = re.compile(r"class_embed|enc_score_head|class_labels_classifier")
_PRIOR = 0.01
"""Each class's score at the start."""


class QueryDecoder(Decoder):
    """Reads rows of a box in pixels and its logits. With `background`, the last logit is that of no object."""

    def __init__(self, background: bool) -> None:
        super().__init__()
        self._background = background

    def scores(self, outputs: Tensor) -> Tensor:
        logits = outputs[..., 4:]
        return logits.softmax(-1)[..., :-1] if self._background else logits.sigmoid()

    def boxes(self, outputs: Tensor, places: Tensor | None = None) -> Tensor:
        boxes = outputs[..., :4].permute(2, 0, 1)
        return boxes if places is None else boxes.gather(2, places.expand(4, -1, -1))


class HubDetector(Detector):
    """The library's network and loss. Only the backbone and the encoder run in mixed precision."""

    max_gradient_norm = 0.1
    mean: Tensor
    deviation: Tensor

    def __init__(self, network: Any, description: Description, frozen: bool) -> None:
        super().__init__()
        self.network: Any = network.to(memory_format=torch.channels_last)
        self._frozen = frozen
        for name in ("mean", "deviation"):
            values = torch.tensor(getattr(description, name), dtype=torch.float32)
            self.register_buffer(name, values.view(3, 1, 1), persistent=False)
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Linear) and self.is_dataset_specific(name):
                nn.init.constant_(layer.bias[: network.config.num_labels], math.log(_PRIOR / (1 - _PRIOR)))
        backbone = self._backbone()
        # The library means to freeze only the first stage of DETR's ResNet, but freezes all of its own ResNet.
        if frozen or not any(each.requires_grad for each in backbone.parameters()):
            backbone.requires_grad_(not frozen)
        freeze_positions(backbone)
        self.train()

    def _backbone(self) -> nn.Module:
        """RF-DETR keeps its neck in the same module."""
        holder = self.network.model.backbone
        return getattr(holder, "backbone", holder)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._backbone().train(mode and not self._frozen)
        return self

    def _run(self, images: Tensor, targets: list[dict[str, Tensor]] | None = None) -> Any:
        height, width = images.shape[2:]
        tall, wide = canvas_size(self.network.config, height, width)
        if (tall, wide) != (height, width):
            images = F.pad(images, (0, wide - width, 0, tall - height), value=GREY / 255)
        lowered = [part for name, part in self.network.model.named_children() if name in ("backbone", "encoder")]
        # In bf16, a box's edge could be off by a 256th of the image.
        with autocast_only(lowered, images.device.type):
            return self.network(pixel_values=(images - self.mean) / self.deviation, labels=targets)

    def _box_unit(self, images: Tensor) -> Tensor:
        """The pixels for which 1 stands in each number of the network's boxes."""
        tall, wide = canvas_size(self.network.config, *images.shape[2:])
        return torch.tensor([wide, tall, wide, tall], dtype=torch.float32, device=images.device)

    def forward(self, images: Tensor) -> Tensor:
        outputs = self._run(images)
        return torch.cat([outputs.pred_boxes * self._box_unit(images), outputs.logits], -1)

    def decoder(self, height: int, width: int) -> Decoder:
        return QueryDecoder(background=self.network.config.model_type == "detr")

    def training_loss(self, labels: Labels, size: Size, autocast: Callable[[], torch.autocast]) -> Loss:
        def loss(batch: Batch, hyper: Mapping[str, Tensor], progress: Tensor) -> Tensor:
            targets = _targets(batch, self._box_unit(batch.images))
            try:
                with autocast(), Repeatable(batch.seeds):
                    return self._run(batch.images, targets).loss
            except ValueError as error:
                if "(corner) format" not in str(error):
                    raise
                # That is how the library refuses boxes that are NaN. The training has diverged.
                return next(each for each in self.parameters() if each.requires_grad).sum() * math.nan

        return loss

    def parameter_groups(self) -> ParameterGroups:
        weights = {
            name: layer.weight
            for name, layer in self.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight.requires_grad
        }
        hidden = [weight for name, weight in weights.items() if not self.is_dataset_specific(name)]
        backbone = [each for each in self._backbone().parameters() if each.requires_grad]
        return ParameterGroups(hidden, list(weights.values()), backbone)

    def fused(self) -> Detector:
        # A deep copy of a norm's statistics would bring along the whole flat buffer in which they lie.
        copies = {id(each): each.clone() for each in self.buffers()}
        return copy.deepcopy(self, copies).eval().requires_grad_(False)

    def is_dataset_specific(self, name: str) -> bool:
        return bool(_CLASS_LAYERS.search(name))


def _targets(batch: Batch, unit: Tensor) -> list[dict[str, Tensor]]:
    """Each image's classes and boxes, as the library takes them."""
    kept = batch.valid.nonzero()[:, 0]
    images, order = batch.image_index[kept].sort(stable=True)
    counts, kept = images.bincount(minlength=len(batch.images)).tolist(), kept[order]
    pairs = zip(batch.labels[kept].split(counts), (batch.boxes.T[kept] / unit).split(counts), strict=True)
    return [{"class_labels": labels, "boxes": boxes} for labels, boxes in pairs]
