"""The papers' anchor-based detectors."""

from typing import TYPE_CHECKING

from aro_detector.families.family import FROZEN, Family
from aro_detector.families.hyperparameter import NOT_NEGATIVE, Hyperparameter

if TYPE_CHECKING:
    from torch import Tensor

    from aro_detector.families.architecture import Architecture, Origin
    from aro_detector.families.detector import Detector

_SIZES = {"wbi-yolosf": "nsml", "yolov5": "nsml", "msff-lite": "sg", "yolov5-lite": "sg"}
MODEL_NAMES = tuple(f"{series}-{size}" for series, sizes in _SIZES.items() for size in sizes)

_LOSS_PARTS = ("siou", "varifocal")
PARTS = {
    "wbi-yolosf": ("frelu", "sppcsp", "bifpn", "aux", "simam", "repconv", "dropblock", *_LOSS_PARTS),
    "yolov5": _LOSS_PARTS,
    "msff-lite": ("rep", "bfn", "gfpn", "csa", "atrous", "softpool", "focal", *_LOSS_PARTS),
    "yolov5-lite": _LOSS_PARTS,
}
"""What can be switched off in each series."""

_RELATIVE_COST = {"n": 1, "s": 2, "g": 2, "m": 3, "l": 4}

_H = Hyperparameter
_HYPERPARAMETERS = (
    _H("box_gain", 5.0, "Weight of the SIoU loss", (1.0, 20.0), NOT_NEGATIVE, log=True),
    _H("class_gain", 2.0, "Weight of the Varifocal loss", (0.4, 10.0), NOT_NEGATIVE, log=True),
    _H("object_gain", 1.0, "Weight of the objectness loss", (0.2, 5.0), NOT_NEGATIVE, log=True),
    _H("aux_gain", 0.25, "Weight of the auxiliary branch's loss", limits=NOT_NEGATIVE, part="aux"),
    _H(
        "anchor_ratio",
        3.0,
        "An anchor takes boxes within this factor of it",
        (2.0, 4.0),
        (1.0, 4.0),
        searched=False,
    ),
    _H("dropblock", 0.05, "Share of features dropped by the end", (0.0, 0.25), (0.0, 0.9), part="dropblock"),
    _H("feature_drop", 0.0, "Share of a frozen backbone's channels dropped", (0.0, 0.6), (0.0, 0.9), part=FROZEN),
    _H(
        "reuse",
        1,
        "On a CPU, epochs that show each augmented sample, whose frozen features are kept",
        (1, 8),
        (1, 100),
        searched=False,
        part=FROZEN,
    ),
)
_DECODING = (
    _H("nms_iou", 0.55, "DIoU above which the weaker of two boxes is dropped", (0.3, 0.8), searched=False),
    _H("vote", 0.0, "How far a box moves to the weighted mean of those that it suppresses", searched=False),
)


def series_and_size(model: str) -> tuple[str, str]:
    return model[:-2], model[-1]


class YoloFamily(Family):
    """The models of both papers, and their baselines."""

    model_names = MODEL_NAMES
    hyperparameters = _HYPERPARAMETERS
    decoding = _DECODING
    capturable = True
    onnx_outputs = "boxes and scores before NMS"

    def parts(self, model: str) -> tuple[str, ...]:
        return PARTS[series_and_size(model)[0]]

    def relative_cost(self, model: str) -> float:
        return _RELATIVE_COST[series_and_size(model)[1]]

    def build(self, architecture: "Architecture", class_count: int) -> "Detector":
        from aro_detector.families.yolo.models.assembly import assemble

        return assemble(architecture, class_count)

    def download(
        self, architecture: "Architecture", revision: str | None
    ) -> "tuple[Origin, dict[str, Tensor]] | None":
        if not architecture.backbone:
            return None
        from aro_detector.families.yolo.models.pretrained import download_encoder

        origin, tensors = download_encoder(architecture, revision)
        return origin, {f"backbone.{name}": tensor for name, tensor in tensors.items()}
