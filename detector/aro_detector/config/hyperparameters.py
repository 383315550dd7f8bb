"""Every hyperparameter of the trainer, declared once. This module does not import torch."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass

from aro_datasets.errors import AroError, refuse_unknown
from aro_detector.config.architecture import PRETRAINED, Architecture

Value = float | int | str
_ANY = (0.0, 1e12)
_SHARE = (0.0, 1.0)


@dataclass(frozen=True)
class Hyperparameter:
    name: str
    default: Value
    meaning: str
    range: tuple[float, float] = (0.0, 1.0)
    """Where a search looks, unless its spec says otherwise."""
    limits: tuple[float, float] = _SHARE
    """What the trainer accepts."""
    log: bool = False
    choices: tuple[str, ...] = ()
    searched: bool = True
    part: str | None = None
    """Set where it controls a part that not every model has."""

    def check(self, value: object) -> Value:
        if self.choices:
            choice = value.lower() if isinstance(value, str) else reprlib.repr(value)
            spelled = {each.lower(): each for each in self.choices}
            refuse_unknown([choice], spelled, self.name)
            return spelled[choice]
        whole = isinstance(self.default, int)
        low, high = self.limits
        if (
            not isinstance(value, int | float)
            or isinstance(value, bool)
            or not low <= value <= high
            or (whole and value % 1)
        ):
            kind = "a whole number" if whole else "a number"
            raise AroError(f"{self.name} must be {kind} from {low:g} to {high:g}, not {reprlib.repr(value)}.")
        return int(value) if whole else float(value)


_H = Hyperparameter
HYPERPARAMETERS = (
    _H("optimizer", "muon", "Update rule", choices=("muon", "adamw", "sgd")),
    _H("lr", 0.004, "Peak learning rate", (3e-4, 3e-2), _ANY, log=True),
    _H(
        "backbone_lr",
        0.2,
        "A pretrained backbone's share of the learning rate",
        (0.01, 1.0),
        log=True,
        part=PRETRAINED,
    ),
    _H("final_lr", 0.05, "Last learning rate, as a share of the peak", (0.005, 0.5), log=True),
    _H("momentum", 0.9, "Momentum; beta 1 for AdamW", (0.7, 0.98), (0.0, 0.999)),
    _H("weight_decay", 0.05, "Decoupled decay of convolution weights", (1e-3, 0.5), _ANY, log=True),
    _H("warmup", 0.05, "Share of the run over which the learning rate rises", (0.0, 0.25)),
    _H("ema", 0.03, "Share of the steps so far that the weight average spans", (0.005, 0.2), log=True),
    _H("batch", 16, "Images in a step", (4, 64), (2, 4096), log=True, searched=False),
    _H("box_gain", 5.0, "Weight of the SIoU loss", (1.0, 20.0), _ANY, log=True),
    _H("class_gain", 2.0, "Weight of the Varifocal loss", (0.4, 10.0), _ANY, log=True),
    _H("object_gain", 1.0, "Weight of the objectness loss", (0.2, 5.0), _ANY, log=True),
    _H("aux_gain", 0.25, "Weight of the auxiliary branch's loss", limits=_ANY, part="aux"),
    _H(
        "anchor_ratio",
        3.0,
        "An anchor takes boxes within this factor of it",
        (2.0, 4.0),
        (1.0, 4.0),
        searched=False,
    ),
    _H("dropblock", 0.05, "Share of features dropped by the end", (0.0, 0.25), (0.0, 0.9), part="dropblock"),
    _H("enhance", "none", "Image enhancement, in training and afterwards", choices=("none", "underwater")),
    _H("copy_paste", 0.0, "Chance that each quarter of a sample gets a pasted small object"),
    _H("mosaic", 0.8, "Chance that a sample joins four images"),
    _H("mosaic_off", 0.15, "Share of the run, at its end, without mosaic or pasting", (0.0, 0.5)),
    _H("scale", 0.4, "Zoom varies by this much either way", (0.0, 0.8), (0.0, 0.95)),
    _H("translate", 0.1, "Largest shift, as a share of the image size", (0.0, 0.4)),
    _H("degrees", 0.0, "Largest rotation", (0.0, 30.0), (0.0, 180.0)),
    _H("shear", 0.0, "Largest shear, in degrees", (0.0, 10.0), (0.0, 40.0)),
    _H("fliplr", 0.5, "Chance of a left-right flip", (0.0, 0.5)),
    _H("flipud", 0.0, "Chance of an up-down flip", (0.0, 0.5)),
    _H("hue", 0.015, "Largest hue shift, in turns of the colour wheel", (0.0, 0.1), (0.0, 0.5)),
    _H("saturation", 0.5, "Saturation varies by this much either way", (0.0, 0.9)),
    _H("brightness", 0.3, "Brightness varies by this much either way", (0.0, 0.8)),
    _H("nms_iou", 0.55, "DIoU above which the weaker of two boxes is dropped", (0.3, 0.8), searched=False),
)


def hyperparameters_of(architecture: Architecture) -> dict[str, Hyperparameter]:
    return {each.name: each for each in HYPERPARAMETERS if each.part in {None, *architecture.parts}}


def effective_values(architecture: Architecture, given: Mapping[str, object]) -> dict[str, Value]:
    """A checked value for each of the model's hyperparameters, the default where none is given."""
    declared = hyperparameters_of(architecture)
    refuse_unknown(given, declared, f"{architecture.model} hyperparameter")
    return {name: each.check(given.get(name, each.default)) for name, each in declared.items()}
