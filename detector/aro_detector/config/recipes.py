"""What a training takes where the user does not say: its model, its start, and the tuned hyperparameters."""

import math
import re

from aro_detector.config.hyperparameters import hyperparameters_of
from aro_detector.families.architecture import Architecture
from aro_detector.families.hyperparameter import Value
from aro_detector.families.yolo import MODEL_NAMES, series_and_size

DEFAULT_MODEL = "yolov5-n"
DEFAULT_BACKBONE = "hf/facebook/dinov2-small"
LITE_BACKBONE = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
SEARCHED_NETWORKS = (
    (DEFAULT_MODEL, DEFAULT_BACKBONE),
    ("yolov5-lite-s", LITE_BACKBONE),
    (DEFAULT_MODEL, "timm/resnet18.a1_in1k"),
    ("yolov5-s", DEFAULT_BACKBONE),
)
"""The models and backbones among which a search chooses by default."""

_USUAL_IMAGES, _SHORT_RUN_SAMPLES = 1000, 6400
_MOST_REUSED_IMAGES = 3000
"""The features of more would not stay in memory, and repeating samples would then save nothing."""
_PLAIN_TRANSFORMER = re.compile(r"timm/(vit|deit3?|eva(02)?|flexivit|aimv2)_")


def default_backbone(model: str) -> str | None:
    """None for a model that takes no backbone."""
    if model not in MODEL_NAMES:
        return None
    return LITE_BACKBONE if series_and_size(model)[0].endswith("lite") else DEFAULT_BACKBONE


def is_frozen_by_default(backbone: str) -> bool:
    return not backbone.startswith("timm/") or bool(_PLAIN_TRANSFORMER.match(backbone))


def tuned_values(architecture: Architecture, epochs: int, images: int | None) -> dict[str, Value]:
    """The values that the `tuned` recipe puts in place of declared defaults.

    `images` counts the training split, and is None where that is unknown.
    """
    values: dict[str, Value] = {"shape": "rectangle"}
    if not architecture.family.is_pretrained:  # A hub detector's family has its own.
        images = images or _USUAL_IMAGES
        values |= _for_length(epochs, images) | _for_start(architecture, epochs, images)
    declared = hyperparameters_of(architecture)
    return {name: value for name, value in values.items() if name in declared}


def _for_length(epochs: int, images: int) -> dict[str, Value]:
    """The fewer the steps, the larger each. The more often an image is seen, the more it is augmented."""
    rate = 0.009 * (epochs * images / _SHORT_RUN_SAMPLES) ** -0.2
    return {
        "lr": round(_clipped(rate, 0.004, 0.009), 4),
        "weight_decay": 0.1,
        "mosaic": _by_length(epochs, 0.45, 0.8),
        "scale": _by_length(epochs, 0.27, 0.4),
        "vote": 1.0,
    }


def _for_start(architecture: Architecture, epochs: int, images: int) -> dict[str, Value]:
    values: dict[str, Value] = {"class_gain": 4.0}
    if not architecture.backbone:
        values = {"class_gain": 8.0, "box_gain": 3.0, "momentum": 0.8}
    elif architecture.frozen:
        # A head soon learns fixed features by heart.
        values |= {
            "feature_drop": _by_length(epochs, 0.1, 0.45),
            "weight_decay": _by_length(epochs, 0.1, 0.3),
            "ema": _by_length(epochs, 0.03, 0.15),
            "reuse": min(math.ceil(epochs / 5), 4) if images <= _MOST_REUSED_IMAGES else 1,
        }
    elif is_frozen_by_default(architecture.backbone):
        values["backbone_lr"] = 0.01  # A transformer forgets at a convolutional network's rate.
    else:
        values["lr"] = 0.005  # More gains nothing, even in a short run.
    if "focal" in architecture.parts:
        del values["class_gain"]  # That loss has another scale.
    return values


def _by_length(epochs: int, short: float, long: float) -> float:
    """A value between those for up to 10 epochs and for 100 or more."""
    return round(short + (long - short) * _clipped(math.log10(epochs / 10), 0, 1), 2)


def _clipped(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
