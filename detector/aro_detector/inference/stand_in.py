"""An untrained network, which costs as much to run as it will when it is trained."""

import copy
import io
import warnings
from functools import cached_property

import torch
from numpy.polynomial import Polynomial
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from aro_detector.config.recipes import SEARCHED_NETWORKS
from aro_detector.config.settings import TrainOptions
from aro_detector.families.detector import Detector, build_model
from aro_detector.inference.flops import gflops
from aro_detector.inference.onnx_export import OPSET, Decoding, for_any_batch, without_shape_checks
from aro_detector.training.starting_weights import starting_weights
from aro_detector.training.weights import Weights

SIDE = "side"
"""The name of the images' height and width, in a graph that leaves them open."""

_KNOWN_BACKBONES = {backbone for _, backbone in SEARCHED_NETWORKS}
"""These do the same at every size, which allows short cuts. Others may pad, or choose windows by the size."""
_TRACED_SIZE, _COUNTED_SIZES = 64, (64, 96, 128)
_CPU = torch.device("cpu")


class StandIn:
    """Builds the network only when it is needed."""

    def __init__(self, options: TrainOptions, start: Weights | None, classes: int) -> None:
        self.architecture = start.completed(options.architecture) if start else options.architecture
        self.classes, self._start = classes, start
        self._is_known = self.architecture.backbone in _KNOWN_BACKBONES

    @classmethod
    def downloaded(cls, options: TrainOptions, classes: int) -> "StandIn":
        data = starting_weights(options)
        return cls(options, Weights.from_bytes(data, options.network) if data else None, classes)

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
        if self._is_known:
            return float(self._gflops_by_area(size**2))
        model = copy.deepcopy(self.model)  # Fake tensors have shapes but no data, and a layer may keep some.
        with FakeTensorMode(allow_non_fake_inputs=True), without_shape_checks():
            return gflops(model, size, _CPU)

    def graph(self, size: int) -> bytes:
        """An ONNX model that takes an image of this size."""
        if self._is_known:
            return self._traced
        return for_any_batch(Decoding(self.model, size).eval(), size).model_proto.SerializeToString()

    @cached_property
    def _gflops_by_area(self) -> Polynomial:
        """Convolutions grow with the area, and attention with its square."""
        counts = [gflops(self.model, size, _CPU) for size in _COUNTED_SIZES]
        return Polynomial.fit([size**2 for size in _COUNTED_SIZES], counts, 2)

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
