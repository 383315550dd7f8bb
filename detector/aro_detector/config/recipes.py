"""What a training takes where the user does not say: its model, its start, and the tuned hyperparameters."""

import re

from aro_detector.config.hyperparameters import hyperparameters_of
from aro_detector.families.architecture import Architecture
from aro_detector.families.hyperparameter import Value
from aro_detector.families.yolo import MODEL_NAMES, series_and_size

DEFAULT_MODEL = "wbi-yolosf-n"
DEFAULT_BACKBONE = "hf/facebook/dinov2-small"
LITE_BACKBONE = "timm/mobilenetv4_conv_small.e2400_r224_in1k"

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
    declared = hyperparameters_of(architecture)
    return {name: value for name, value in values.items() if name in declared}
