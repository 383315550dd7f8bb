"""An untrained network, which costs as much to run as it will when it is trained."""

import copy
import io
import warnings
from functools import cached_property

import torch
from torch import nn

from aro_detector.config.recipes import SEARCHED_NETWORKS
from aro_detector.config.settings import TrainOptions
from aro_detector.families.detector import Detector, build_model
from aro_detector.inference.flops import gflops
from aro_detector.inference.onnx_export import OPSET, Decoding, for_any_batch
from aro_detector.training.weights import Weights

SIDE = "side"
"""The name of the images' height and width, in a graph that leaves them open."""

_TRACEABLE = {backbone for _, backbone in SEARCHED_NETWORKS}
"""A trace of other backbones may hold only for the size at which it was taken."""
_TRACED_SIZE = 64


class StandIn:
    """Builds the network only when it is needed."""

    def __init__(self, options: TrainOptions, start: Weights | None, classes: int) -> None:
        self.architecture = start.completed(options.architecture) if start else options.architecture
        self.classes, self._start = classes, start

    @cached_property
    def model(self) -> Detector:
        """Fused, and on the CPU."""
        model = build_model(self.architecture, self.classes)
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):  # Or activations fade to denormal numbers, which are slow.
                nn.init.constant_(layer.bias, 0.1)
        if self._start:
            self._start.start(model, [str(each) for each in range(self.classes)])
        return model.fused()

    def gflops(self, size: int) -> float:
        return gflops(self._without_data, size, torch.device("meta"))

    def graph(self, size: int) -> bytes:
        """An ONNX model that takes an image of this size."""
        if self.architecture.backbone in _TRACEABLE:
            return self._traced
        return for_any_batch(Decoding(self.model, size).eval(), size).model_proto.SerializeToString()

    @cached_property
    def _without_data(self) -> Detector:
        return copy.deepcopy(self.model).to("meta")

    @cached_property
    def _traced(self) -> bytes:
        """One graph for all sizes. Torch's older exporter makes it in a sixth of the time that one size takes."""
        file, image = io.BytesIO(), torch.zeros(1, 3, _TRACED_SIZE, _TRACED_SIZE)
        model = Decoding(self.model, _TRACED_SIZE).eval()
        # Only this table is made for one size. Its first entry serves every place, for the same arithmetic.
        model.decoder.sites = model.decoder.get_buffer("sites")[:, :1]
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model,
                (image,),
                file,  # type: ignore[arg-type]
                input_names=["images"],
                opset_version=OPSET,
                dynamo=False,
                dynamic_axes={"images": {2: SIDE, 3: SIDE}},
            )
        return file.getvalue()
