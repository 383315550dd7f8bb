"""The models, by name."""

import threading
from typing import NamedTuple

import torch
from torch import nn

from aro_detector.models.backbones import AuxiliaryBackbone, CSPBackbone
from aro_detector.models.blocks import SPP, SPPCSP, Conv, Focus, FReLU, RepConv, silu
from aro_detector.models.detector import Detector
from aro_detector.models.head import Head
from aro_detector.models.necks import BiFPN, PANet


class _Size(NamedTuple):
    stem_width: int
    depth: int

    @property
    def widths(self) -> list[int]:
        return [self.stem_width << stage for stage in range(5)]

    @property
    def depths(self) -> list[int]:
        return [self.depth * blocks for blocks in (1, 2, 3, 1)]


_SIZES = {"n": _Size(16, 1), "s": _Size(32, 1), "m": _Size(48, 2), "l": _Size(64, 3)}


def _yolov5(size: _Size, class_count: int) -> Detector:
    widths = size.widths
    backbone = CSPBackbone(Conv(3, widths[0], 6, 2), widths, size.depths, silu, SPP(widths[-1]))
    return Detector(backbone, PANet(widths[2:], size.depth), Head(widths[2:], class_count, nn.Identity))


def _wbi_yolosf(size: _Size, class_count: int) -> Detector:
    widths = size.widths
    backbone = CSPBackbone(Focus(widths[0], FReLU), widths, size.depths, FReLU, SPPCSP(widths[-1], FReLU))
    neck_width, aux_widths = widths[2], widths[1:4]
    auxiliary = AuxiliaryBackbone(widths[2:], aux_widths), Head(aux_widths, class_count, nn.Identity)
    return Detector(
        backbone, BiFPN(widths[2:], neck_width), Head([neck_width] * 3, class_count, RepConv), auxiliary
    )


_FAMILIES = {"wbi-yolosf": _wbi_yolosf, "yolov5": _yolov5}
_GLOBAL_GENERATOR = threading.Lock()


def build_model(name: str, class_count: int, seed: int = 0) -> Detector:
    """Built on the CPU, so that a seed gives the same start on every device."""
    family, _, size = name.rpartition("-")
    with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return _FAMILIES[family](_SIZES[size], class_count).channels_last()
