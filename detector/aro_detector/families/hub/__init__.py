"""transformers' detectors, fine-tuned from a checkpoint on the Hugging Face hub or in a folder."""

from typing import TYPE_CHECKING

from aro_datasets.errors import AroError
from aro_detector.families.family import PRETRAINED, Family
from aro_detector.families.hyperparameter import NOT_NEGATIVE, Hyperparameter
from aro_detector.families.pretrained.names import hub_name, names_a_network

if TYPE_CHECKING:
    from torch import Tensor

    from aro_detector.families.architecture import Architecture, Origin
    from aro_detector.families.detector import Detector

_H = Hyperparameter
_HYPERPARAMETERS = (
    _H("optimizer", "adamw", "Update rule", choices=("muon", "adamw", "sgd"), searched=False),
    _H("lr", 2e-4, "Peak learning rate", (2e-5, 2e-3), NOT_NEGATIVE, log=True),
    _H("backbone_lr", 0.1, "The backbone's share of the learning rate", (0.01, 1.0), log=True, part=PRETRAINED),
    _H("weight_decay", 1e-4, "Decoupled decay of the layers' weights", (1e-5, 0.1), NOT_NEGATIVE, log=True),
    _H("mosaic", 0.0, "Chance that a sample joins four images"),
)
_FILES = ".pt", ".yaml", ".yml"
"""Weights and Ultralytics' models, for which there is better advice than that they are no folders."""


class HubFamily(Family):
    """D-FINE, RT-DETR, RF-DETR and DETR. Their losses match boxes on the host, so no step is captured."""

    model_names = ()
    hyperparameters = _HYPERPARAMETERS
    checked_as = "yolov5-n"  # With random weights, near ties decide the queries and their matches.
    is_pretrained = True

    def has_model(self, model: str) -> bool:
        if (on_hub := hub_name(model)) and on_hub.prefix == "timm":
            raise AroError(f"{model} is a backbone, not a detector. Give it as --backbone.")
        return bool(on_hub) or (names_a_network(model) and not model.lower().endswith(_FILES))

    def build(self, architecture: "Architecture", class_count: int) -> "Detector":
        from aro_detector.families.hub.loading import build_detector

        return build_detector(architecture, class_count)

    def download(self, architecture: "Architecture", revision: str | None) -> "tuple[Origin, dict[str, Tensor]]":
        from aro_detector.families.hub.loading import download_detector

        return download_detector(architecture.model, revision)
