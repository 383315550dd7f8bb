"""A fused detector as ONNX, with its boxes decoded."""

import json
import logging
import math
import os
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import onnxruntime
import torch
from torch import Tensor, nn

from aro_datasets.errors import AroError
from aro_detector.families.detector import Detector
from aro_detector.training.weights import Weights

OPSET = 18
_TOLERANCE = 1e-3
"""Of a score, and of a coordinate as a share of the image size."""
_MOST_QUERIES = 1000


class Decoding(nn.Module):
    """Gives (images, places, 4) centres and sizes in pixels, and (images, places, classes) scores."""

    def __init__(self, model: Detector, imgsz: int) -> None:
        super().__init__()
        self.model, self.decoder = model, model.decoder(imgsz, imgsz)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model(images)
        return self.decoder.boxes(outputs).permute(1, 2, 0), self.decoder.scores(outputs)


def without_shape_checks() -> AbstractContextManager[object]:
    """transformers' checks of shapes need the tensors' data, and have no form in ONNX."""
    return mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1")


def _without_idle_masks() -> AbstractContextManager[object]:
    """For an export, transformers gives attention a mask that hides nothing. It can take a quarter of the time."""
    if masks := sys.modules.get("transformers.masking_utils"):
        return mock.patch.object(masks, "is_torchdynamo_exporting", lambda: False)
    return nullcontext()


def _gelu(x: Any, approximate: str = "none") -> Any:
    """In the order of operations that onnxruntime fuses into one, which the exporter's own is not."""
    from onnxscript import opset18

    op: Any = opset18  # Its annotations leave out plain numbers.
    if approximate == "none":
        curve = op.Erf(op.Div(x, math.sqrt(2)))
    else:
        curve = op.Tanh(op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi)))
    return op.Mul(op.Mul(x, 0.5), op.Add(curve, 1.0))


def exported(model: nn.Module, images: Tensor, **options: Any) -> torch.onnx.ONNXProgram:
    """Export a network whose input is `images`, with further options of torch's exporter."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    options["custom_translation_table"] = {torch.ops.aten.gelu.default: _gelu}
    # The warnings are about torch's own internals.
    with warnings.catch_warnings(action="ignore"), without_shape_checks(), _without_idle_masks():
        program = torch.onnx.export(
            model, (images,), input_names=["images"], opset_version=OPSET, verbose=False, **options
        )
    assert program is not None
    return program


def for_any_batch(model: Decoding, imgsz: int) -> torch.onnx.ONNXProgram:
    """The graph that `aro convert` writes."""
    images = torch.zeros(2, 3, imgsz, imgsz)
    return exported(model, images, output_names=["boxes", "scores"], dynamic_shapes=[{0: "batch"}])


def to_onnx(weights: Weights, imgsz: int) -> bytes:
    """Export a model for any number of square images, and check it against torch under onnxruntime."""
    model = Decoding(weights.for_inference(torch.device("cpu")), imgsz).eval()
    images = torch.rand(3, 3, imgsz, imgsz, generator=torch.Generator().manual_seed(0))
    program = for_any_batch(model, imgsz)
    for node in program.model.graph:
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    described = {
        "classes": weights.classes,
        "imgsz": imgsz,
        **weights.decoding,
        "enhance": weights.enhance,
        "sample_range": weights.range_for(None),
    }
    program.model.metadata_props.update({key: json.dumps(value) for key, value in described.items()})
    data: bytes = program.model_proto.SerializeToString()

    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    outputs = map(torch.from_numpy, session.run(None, {"images": images.numpy()})), model(images)
    theirs, ours = (torch.cat([boxes / imgsz, scores], -1) for boxes, scores in outputs)
    difference = (theirs - ours).abs().max().item()
    if weights.architecture.family.is_pretrained:  # At a near tie, rounding may give one image other queries.
        difference = torch.stack([*map(_difference, theirs, ours)]).median().item()
    if not difference <= _TOLERANCE:
        raise AroError(f"The ONNX model differs from torch's by {difference:.2g}, so it was not written.")
    return data


def _difference(theirs: Tensor, ours: Tensor) -> Tensor:
    """The largest difference between two lists of an image's places. Queries may come in another order."""
    differences = (theirs - ours).abs().amax(1)
    if 0 < (moved := differences > _TOLERANCE).sum() <= _MOST_QUERIES:
        differences[moved] = torch.cdist(ours[moved], theirs[moved], math.inf).amin(1)
    return differences.max()
