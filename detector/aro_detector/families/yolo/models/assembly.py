"""Puts each named model together from its backbone, neck and head."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from aro_detector.families.architecture import Architecture
from aro_detector.families.yolo import series_and_size
from aro_detector.families.yolo.models.adapter import TokenPyramid
from aro_detector.families.yolo.models.backbones import AuxiliaryBackbone, Backbone, CSPBackbone, RepVGGBackbone
from aro_detector.families.yolo.models.blocks import (
    CSP,
    SPP,
    SPPCSP,
    Conv,
    CrossStage,
    Focus,
    FReLU,
    RepConv,
    SimAM,
    silu,
)
from aro_detector.families.yolo.models.detector import YoloDetector
from aro_detector.families.yolo.models.encoders import TokenEncoder
from aro_detector.families.yolo.models.gfpn import GeneralisedFPN, SoftPool
from aro_detector.families.yolo.models.head import Head
from aro_detector.families.yolo.models.necks import BiFPN, Neck, PANet
from aro_detector.families.yolo.models.pretrained import load_encoder
from aro_detector.families.yolo.models.shuffle import ShuffleBackbone
from aro_detector.families.yolo.models.transformers import AtrousFormer, CSAFormer

_STEM_WIDTH_AND_DEPTH = {"n": (16, 1), "s": (32, 1), "m": (48, 2), "l": (64, 3)}
_LITE_PANET = {"s": ((64, 128, 256), 1), "g": ((128, 128, 128), 3)}
_LITE_GFPN = {"s": (96, 1), "g": (128, 2)}
"""Widths and depths."""


def _adapted(backbone: Backbone, width: int) -> tuple[TokenPyramid | None, list[int]]:
    """What turns the backbone's output into a pyramid, if it is none, and that pyramid's widths."""
    adapter = TokenPyramid(backbone.widths, width) if isinstance(backbone, TokenEncoder) else None
    return adapter, (adapter or backbone).widths


def _csp_detector(architecture: Architecture, class_count: int) -> YoloDetector:
    """YOLOv5, and WBi-YOLOSF, which adds its parts to it."""
    parts, (series, size) = architecture.parts, series_and_size(architecture.model)
    stem_width, depth = _STEM_WIDTH_AND_DEPTH[size]
    widths = [stem_width << stage for stage in range(5)]
    backbone: Backbone
    if architecture.backbone:
        backbone = load_encoder(architecture)
    else:
        act = FReLU if "frelu" in parts else silu
        stem = Focus(widths[0], act) if series == "wbi-yolosf" else Conv(3, widths[0], 6, 2)
        pool = SPPCSP(widths[-1], act) if "sppcsp" in parts else SPP(widths[-1])
        backbone = CSPBackbone(stem, widths, [depth * blocks for blocks in (1, 2, 3, 1)], act, pool)
    adapter, inputs = _adapted(backbone, widths[2])
    neck = BiFPN(inputs, widths[2]) if "bifpn" in parts else PANet(inputs, widths[2:], depth)
    auxiliary = None
    if "aux" in parts:
        auxiliary = AuxiliaryBackbone(inputs, widths[1:4]), Head(widths[1:4], class_count, nn.Identity)
    head = Head(neck.widths, class_count, RepConv if "repconv" in parts else nn.Identity)
    return YoloDetector(parts, backbone, adapter, neck, head, auxiliary, SimAM() if "simam" in parts else None)


def _lite_detector(architecture: Architecture, class_count: int) -> YoloDetector:
    """YOLOv5-Lite, and the multi-scale feature fusion detector, which adds its parts to it."""
    parts, size = architecture.parts, series_and_size(architecture.model)[1]
    backbone: Backbone
    if architecture.backbone:
        backbone = load_encoder(architecture)
    elif size == "s":
        backbone = ShuffleBackbone("rep" in parts, "bfn" in parts)
    else:
        backbone = RepVGGBackbone("rep" not in architecture.without, "bfn" in parts)
    widths, depth = _LITE_GFPN[size] if "gfpn" in parts else _LITE_PANET[size]

    def output_stage(level: int, inputs: int, outputs: int) -> nn.Module:
        if level == 0 and "csa" in parts:
            return CrossStage(inputs, outputs, CSAFormer(outputs // 2))
        if level > 0 and "atrous" in parts:
            return CrossStage(inputs, outputs, AtrousFormer(outputs // 2, reduction=3 - level))
        return CSP(inputs, outputs, depth, shortcut=False)

    adapter, inputs = _adapted(backbone, _LITE_PANET[size][0][0])
    neck: Neck
    if isinstance(widths, Sequence):
        neck = PANet(inputs, widths, depth, output_stage, SoftPool if "softpool" in parts else None)
    else:
        pool = SoftPool if "softpool" in parts else partial(nn.MaxPool2d, 2)
        neck = GeneralisedFPN(inputs, widths, depth, output_stage, pool())
    return YoloDetector(parts, backbone, adapter, neck, Head(neck.widths, class_count, nn.Identity))


def assemble(architecture: Architecture, class_count: int) -> YoloDetector:
    build = _lite_detector if series_and_size(architecture.model)[0].endswith("lite") else _csp_detector
    return build(architecture, class_count).channels_last()
