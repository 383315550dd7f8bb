"""A detector is a backbone, a neck and a head, with the anchors that give its outputs meaning."""

import copy
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aro_detector.data.batch import Batch
from aro_detector.data.loading import Labels
from aro_detector.data.shapes import Size
from aro_detector.families.architecture import FROZEN, PRETRAINED
from aro_detector.families.detector import Detector, Loss, ParameterGroups
from aro_detector.families.yolo.anchors import anchors_for
from aro_detector.families.yolo.decoding import AnchorDecoder
from aro_detector.families.yolo.loss import DetectionLoss
from aro_detector.families.yolo.models.blocks import drop_blocks, drop_channels, fold
from aro_detector.families.yolo.models.head import ANCHORS_PER_LEVEL, STRIDES, class_scores


class YoloDetector(Detector):
    """The network of any of this family's models. `parts` are those that are switched on."""

    anchors: Tensor
    """(levels, anchors, 2): width and height in pixels."""

    def __init__(
        self,
        parts: frozenset[str],
        backbone: nn.Module,
        adapter: nn.Module | None,
        neck: nn.Module,
        head: nn.Module,
        auxiliary: tuple[nn.Module, nn.Module] | None = None,
        attention: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.parts = parts
        self.backbone, self.adapter, self.neck, self.head = backbone, adapter, neck, head
        if FROZEN in parts:
            backbone.requires_grad_(False).eval()
        self.attention = attention or nn.Identity()
        self.aux_backbone = auxiliary[0] if auxiliary else None
        self.aux_head = auxiliary[1] if auxiliary else None
        self.register_buffer("anchors", torch.ones(len(STRIDES), ANCHORS_PER_LEVEL, 2))

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_from(images, ())

    def frozen_features(self, images: Tensor) -> list[Tensor]:
        return self.backbone(images) if FROZEN in self.parts else []

    def forward_from(self, images: Tensor, features: Sequence[Tensor]) -> Tensor:
        return self.head(self.mixed(self.pyramid(images, features)))

    def pyramid(self, images: Tensor, features: Sequence[Tensor] = ()) -> list[Tensor]:
        """The backbone's maps at the three strides."""
        maps = list(features) or self.backbone(images)
        return maps if self.adapter is None else self.adapter(images, maps)

    def mixed(self, maps: list[Tensor]) -> list[Tensor]:
        """What the head sees of the backbone's maps."""
        return [self.attention(x) for x in self.neck(maps)]

    def training_outputs(
        self, images: Tensor, drop_rate: Tensor | None, seeds: Tensor, features: Sequence[Tensor] = ()
    ) -> tuple[Tensor, Tensor | None]:
        """The main head's raw outputs, and the auxiliary head's where there is one."""
        maps = self.pyramid(images, features)
        auxiliary = None
        if self.aux_backbone is not None and self.aux_head is not None:
            auxiliary = self.aux_head(self.aux_backbone(images, maps))
        if drop_rate is not None:
            maps = [drop_blocks(x, drop_rate, seeds) for x in maps]
        return self.head(self.mixed(maps)), auxiliary

    def training_loss(self, labels: Labels, size: Size, autocast: Callable[[], torch.autocast]) -> Loss:
        head_loss = DetectionLoss(self.anchors, size, self.parts, labels.classes.bincount())

        def loss(batch: Batch, hyper: Mapping[str, Tensor], progress: Tensor) -> Tensor:
            drop_rate = hyper["dropblock"] * progress if "dropblock" in hyper else None
            with autocast():
                if features := batch.features or self.frozen_features(batch.images):
                    features = drop_channels(features, hyper["feature_drop"], batch.seeds)
                main, auxiliary = self.training_outputs(batch.images, drop_rate, batch.seeds, features)
            candidates = head_loss.candidates(batch, hyper["anchor_ratio"])
            total = head_loss(main, batch, candidates, hyper)
            if auxiliary is not None:
                total = total + hyper["aux_gain"] * head_loss(auxiliary, batch, candidates, hyper)
            return total

        return loss

    def decoder(self, height: int, width: int) -> AnchorDecoder:
        return AnchorDecoder(self.anchors, height, width)

    def parameter_groups(self) -> ParameterGroups:
        maps = (module for module in self.modules() if isinstance(module, nn.Conv2d | nn.Linear))
        trained = [each for each in maps if each.weight.requires_grad]
        convs = [each for each in trained if isinstance(each, nn.Conv2d)]
        return ParameterGroups(
            # Output layers have a bias, and a depthwise filter bank is no linear map.
            matrices=[conv.weight for conv in convs if conv.bias is None and conv.groups == 1],
            decayed=[each.weight for each in trained],
            pretrained=list(self.backbone.parameters()) if PRETRAINED in self.parts else [],
        )

    def fit_to(self, labels: Labels) -> None:
        self.anchors.copy_(anchors_for(labels))

    def is_dataset_specific(self, name: str) -> bool:
        return "head.outputs." in name or name == "anchors"

    def heat_maps(self, images: Tensor) -> Tensor:
        """Grad-CAM on the maps that the head sees."""
        with torch.no_grad():
            maps = self.mixed(self.pyramid(images))
        with torch.enable_grad():
            maps = [x.requires_grad_() for x in maps]
            # A high power lets the confident sites outweigh the thousands of others.
            gradients = torch.autograd.grad(class_scores(self.head(maps)).pow(4).sum(), maps)
        heat = torch.zeros_like(images[:, :1])
        for x, gradient in zip(maps, gradients, strict=True):
            level = (gradient.sum((2, 3), keepdim=True) * x.detach()).sum(1, keepdim=True)
            heat += F.interpolate(level.relu(), images.shape[2:], mode="bilinear")
        return (heat / heat.amax((2, 3), keepdim=True).clamp(min=1e-30))[:, 0]

    def fused(self) -> "YoloDetector":
        """A copy for inference: no auxiliary branch, and norms and RepConv branches folded into convolutions."""
        # Left alone, deepcopy would copy the whole flat buffer that the statistics lie in.
        statistics = {id(buffer): buffer.clone() for buffer in self.buffers()}
        layers = copy.deepcopy((self.backbone, self.adapter, self.neck, self.head), statistics)
        model = YoloDetector(self.parts, *layers, attention=self.attention).eval().requires_grad_(False)
        model.anchors = self.anchors.clone()
        fold(model)
        return model.channels_last()

    def channels_last(self) -> "YoloDetector":
        self.to(memory_format=torch.channels_last)
        return self
