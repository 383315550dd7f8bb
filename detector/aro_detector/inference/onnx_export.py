"""A fused detector as ONNX, with its boxes decoded."""

import json
import logging
import warnings

import numpy as np
import torch
from torch import Tensor, nn

from aro_datasets.errors import AroError, import_extra
from aro_detector.families.detector import Detector
from aro_detector.training.weights import Weights

_TOLERANCE = 1e-3
"""Of a score, and of a coordinate as a share of the image size."""


class Decoding(nn.Module):
    """Gives (images, places, 4) centres and sizes in pixels, and (images, places, classes) scores."""

    def __init__(self, model: Detector, imgsz: int) -> None:
        super().__init__()
        self.model, self.decoder = model, model.decoder(imgsz, imgsz)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model(images)
        return self.decoder.boxes(outputs).permute(1, 2, 0), self.decoder.scores(outputs)


def to_onnx(weights: Weights, imgsz: int) -> bytes:
    """Export a model for any number of square images, and check it against torch under onnxruntime."""
    _, onnxruntime = (import_extra(name, "onnx", "aro convert") for name in ("onnxscript", "onnxruntime"))
    model = Decoding(weights.for_inference(torch.device("cpu")), imgsz).eval()
    images = torch.rand(3, 3, imgsz, imgsz, generator=torch.Generator().manual_seed(0))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # They are about torch's own internals.
        program = torch.onnx.export(
            model,
            (images[:2],),
            input_names=["images"],
            output_names=["boxes", "scores"],
            dynamic_shapes=[{0: "batch"}],
            opset_version=18,
            verbose=False,
        )
    assert program is not None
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
    pairs = zip(session.run(None, {"images": images.numpy()}), model(images), (imgsz, 1), strict=True)
    worst = max(float(np.abs(theirs - ours.numpy()).max()) / scale for theirs, ours, scale in pairs)
    if not worst <= _TOLERANCE:
        raise AroError(f"The ONNX model differs from torch's by {worst:.2g}, so it was not written.")
    return data
