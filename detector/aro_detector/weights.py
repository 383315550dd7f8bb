"""Weights files: tensors and plain values only, so that loading one runs no code."""

import io
import zipfile
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aro_datasets.errors import AroError, refuse_newer
from aro_detector.models import build_model
from aro_detector.models.detector import Detector

FORMAT_VERSION = 1


def pack(kind: str, content: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save({f"aro_{kind}": FORMAT_VERSION, **content}, buffer)
    return buffer.getvalue()


def unpack(kind: str, data: bytes, name: str) -> dict[str, Any]:
    try:
        # The file is a zip archive, whose checksums torch writes but does not verify.
        if zipfile.ZipFile(io.BytesIO(data)).testzip():
            raise zipfile.BadZipFile
        content: dict[str, Any] = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        version = content.pop(f"aro_{kind}")
    except Exception as error:  # Foreign and damaged files fail in a dozen ways.
        raise AroError(f"{name} is damaged, or is not a {kind} file written by aro.") from error
    refuse_newer(version, FORMAT_VERSION, name)
    return content


@dataclass(frozen=True)
class Weights:
    model: str
    classes: list[str]
    imgsz: int
    nms_iou: float
    tensors: dict[str, Tensor]
    """Unfused and with the auxiliary branch, so that training can go on from them."""

    def to_bytes(self) -> bytes:
        return pack("weights", vars(self))

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> "Weights":
        return cls(**unpack("weights", data, name))

    def for_inference(self, device: torch.device) -> Detector:
        model = build_model(self.model, len(self.classes))
        model.load_state_dict(self.tensors)
        return model.to(device).fused()

    def refuse_other_model(self, model: str) -> None:
        if model != self.model:
            raise AroError(f"The weights are of {self.model}, not {model}. Pass --model {self.model}.")

    def start(self, model: Detector, classes: list[str]) -> None:
        """Load into `model`. With other classes, it keeps its own output layers and anchors."""
        tensors = self.tensors
        if classes != self.classes:
            tensors = {
                name: each for name, each in tensors.items() if "head.outputs." not in name and name != "anchors"
            }
        model.load_state_dict(model.state_dict() | tensors)
