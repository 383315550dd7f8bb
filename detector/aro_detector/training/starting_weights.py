"""What a training starts from: a weights file, a pretrained backbone, or nothing."""

from typing import Any

import msgspec

from aro_datasets.storage.store import read_location
from aro_detector.config.settings import TrainOptions
from aro_detector.families.yolo.models.pretrained import TimmBackbone
from aro_detector.training.weights import Weights


def starting_weights(options: TrainOptions) -> bytes | None:
    """A checked weights file. A downloaded backbone becomes one, so that a run can keep it for its workers."""
    if options.weights:
        data = read_location(options.weights)
        Weights.from_bytes(data, options.weights).refuse_other(options.architecture)
        return data
    if options.backbone:
        tensors = TimmBackbone(options.backbone, pretrained=True).state_dict(prefix="backbone.")
        return Weights(options.architecture, [], options.imgsz, 0.0, dict(tensors)).to_bytes()
    return None


def architecture_in(location: str) -> dict[str, Any]:
    """As settings."""
    return msgspec.structs.asdict(Weights.from_bytes(read_location(location), location).architecture)
