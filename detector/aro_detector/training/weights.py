"""Weights files: tensors and plain values only, so that loading one runs no code."""

import io
import math
import zipfile
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import torch
from torch import Tensor

from aro_datasets.decoding.sample_ranges import FULL_16_BITS, SampleRange, flattens, in_words
from aro_datasets.errors import AroError, refuse_newer
from aro_datasets.schema import TrainedOn
from aro_detector.data import MAX_STRIDE
from aro_detector.families.architecture import Architecture
from aro_detector.families.detector import Detector, build_model
from aro_detector.training.foreign_weights import what_else

FORMAT_VERSIONS = {"weights": 3, "checkpoint": 1}


def pack(kind: str, content: dict[str, Any]) -> bytes:
    """Make a weights or checkpoint file, marked with its format's version."""
    buffer = io.BytesIO()
    torch.save({f"aro_{kind}": FORMAT_VERSIONS[kind], **content}, buffer)
    return buffer.getvalue()


def unpack(kind: str, data: bytes, name: str) -> dict[str, Any]:
    """Read what `pack` made. It refuses damaged, foreign and newer files."""
    try:
        # The file is a zip archive, whose checksums torch writes but does not verify.
        if zipfile.ZipFile(io.BytesIO(data)).testzip():
            raise zipfile.BadZipFile
        content: dict[str, Any] = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        version = content.pop(f"aro_{kind}")
    except Exception as error:  # Foreign and damaged files fail in a dozen ways.
        raise AroError(f"{name} is damaged, or is not a {kind} file written by aro.") from error
    refuse_newer(version, FORMAT_VERSIONS[kind], name)
    return content


class _Header(msgspec.Struct):
    classes: list[str]
    imgsz: Annotated[int, msgspec.Meta(ge=64, le=4096, multiple_of=MAX_STRIDE)]
    tensors: dict[str, Any]
    enhance: Literal["none", "underwater"] = "none"
    sample_range: SampleRange | msgspec.UnsetType | None = msgspec.UNSET
    trained_on: TrainedOn | None = None
    shape: Literal["square", "rectangle"] = "square"

    def __post_init__(self) -> None:
        if self.sample_range and not 0 < self.sample_range[1] - self.sample_range[0] < math.inf:
            raise ValueError("`sample_range` must rise")


@dataclass(frozen=True)
class Weights:
    """The content of a weights file: a model's tensors, and all that is needed to use them."""

    architecture: Architecture
    classes: list[str]
    """Empty in a file that holds only a pretrained backbone."""
    imgsz: int
    decoding: dict[str, float]
    """The values of the family's decoding hyperparameters. Each is a key of its own in the file."""
    tensors: dict[str, Tensor]
    """The whole state dict, unfused, so that training can go on from them."""
    enhance: str = "none"
    sample_range: SampleRange | msgspec.UnsetType | None = None
    """That of the training data. None if it was all 8-bit, and unset in a file that does not say."""
    trained_on: TrainedOn | None = None
    shape: str = "square"
    """That of the training's samples, and so of the images that it is scored on."""

    def to_bytes(self) -> bytes:
        content = msgspec.to_builtins(self.architecture) | {"classes": self.classes, "imgsz": self.imgsz}
        content |= self.decoding | {"tensors": self.tensors, "enhance": self.enhance, "shape": self.shape}
        if self.sample_range is not msgspec.UNSET:
            content["sample_range"] = self.sample_range
        return pack("weights", content | {"trained_on": msgspec.to_builtins(self.trained_on)})

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> "Weights":
        if other := what_else(data, name):
            raise AroError(f"{name} is not a weights file written by aro, but {other}")
        content = unpack("weights", data, name)
        try:
            architecture, header = msgspec.convert(content, Architecture), msgspec.convert(content, _Header)
            fields = [(each.name, float, each.default) for each in architecture.family.decoding]
            decoding = msgspec.structs.asdict(msgspec.convert(content, msgspec.defstruct("Decoding", fields)))
        except msgspec.ValidationError as error:
            raise AroError(f"{name} is not a weights file written by aro: {error}.") from error
        return cls(architecture, decoding=decoding, **msgspec.structs.asdict(header))

    def range_for(self, measured: SampleRange | None) -> SampleRange | None:
        """How to decode images whose own range is `measured`, so that they look as those in training did."""
        return None if self.sample_range is msgspec.UNSET else self.sample_range or measured

    def range_remark(self, measured: SampleRange | None) -> str | None:
        """What the user should know about `range_for`."""
        if not measured:
            return None
        if self.sample_range is None:
            return f"The weights were trained on 8-bit images. In those here that are not, {in_words(measured)}."
        if self.sample_range is msgspec.UNSET:
            advice = "The weights record no sample range, so 16-bit images keep their top byte. Train again."
            return None if measured == FULL_16_BITS else advice
        if flattens(self.sample_range, measured):
            return (
                f"For these weights {in_words(self.sample_range)}, which leaves images of about "
                f"{measured[0]:g} to {measured[1]:g} nearly flat. Give images in the units of the training data."
            )
        return None

    def model(self) -> Detector:
        if not self.classes:
            raise AroError("The weights hold only a pretrained backbone. Train a detector with `aro train`.")
        model = build_model(self.architecture, len(self.classes))
        self._load(model, self.tensors)
        return model

    def for_inference(self, device: torch.device) -> Detector:
        return self.model().to(device).fused()

    def refuse_other(self, architecture: Architecture) -> None:
        own = self.architecture
        if not own.fits(architecture, pretrained_only=not self.classes):
            raise AroError(f"The weights are of another model than `{architecture.flags}`. Pass {own.flags}.")

    def completed(self, architecture: Architecture) -> Architecture:
        """The network that these weights are to start, with their origin."""
        self.refuse_other(architecture)
        return msgspec.structs.replace(architecture, origin=self.architecture.origin)

    def start(self, model: Detector, classes: list[str]) -> None:
        """Load into `model`. With other classes, it keeps its own tensors that depend on the dataset."""
        tensors = self.tensors
        if classes != self.classes:
            tensors = {name: each for name, each in tensors.items() if not model.is_dataset_specific(name)}
        self._load(model, model.state_dict() | tensors)

    def _load(self, model: Detector, tensors: dict[str, Tensor]) -> None:
        try:
            model.load_state_dict(tensors)
        except RuntimeError as error:  # Another release of timm may lay its network out differently.
            raise AroError(f"The weights do not fit `{self.architecture.flags}`. {str(error)[:300]}") from error
