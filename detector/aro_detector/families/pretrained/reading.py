"""Reads a pretrained network by its name: its revision, its description and its tensors."""

import logging
from typing import Any, NamedTuple

import msgspec
import numpy as np
from torch import Tensor

from aro_datasets.errors import AroError
from aro_detector.families.pretrained.description import Description
from aro_detector.families.pretrained.files import CONFIG, WEIGHTS, Files, Folder, Repository
from aro_detector.families.pretrained.libraries import quietly
from aro_detector.families.pretrained.names import hub_name

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_USUAL_PROCESSORS: dict[str, dict[str, Any]] = {
    **{kind: {"do_normalize": False} for kind in ("d_fine", "rt_detr", "rt_detr_v2")},
    **{kind: {"image_mean": 0.5, "image_std": 0.5} for kind in ("beit", "ijepa", "siglip", "vit")},
}
"""For what a checkpoint's own processor leaves unsaid. Other kinds take ImageNet's values."""


class Checkpoint(NamedTuple):
    revision: str
    description: Description
    tensors: dict[str, Tensor]
    """As the file names them."""


def read_checkpoint(name: str, revision: str | None = None) -> Checkpoint:
    """Read a network from a folder, the cache or the hub. `revision` is that of an earlier reading, to repeat."""
    files: Files
    with quietly(name):
        if not (on_hub := hub_name(name)):
            files = Folder(name, revision)
        elif on_hub.prefix == "hf":
            files = Repository(name, on_hub.name, revision or on_hub.revision, CONFIG)
        else:
            from aro_detector.families.pretrained import timm_networks

            repository, file = timm_networks.hub_location(on_hub.name)
            files = Repository(name, repository, revision or on_hub.revision, file)
            return Checkpoint(files.revision, timm_networks.described(on_hub.name), files.tensors(file))
        return Checkpoint(files.revision, _described(files), files.tensors(WEIGHTS))


def _described(files: Files) -> Description:
    config = files.document(CONFIG) or {}
    if "architecture" in config:
        stated = config.get("pretrained_cfg", config)
        layers = {"architecture": config["architecture"], "model_args": config.get("model_args") or {}}
        processor = {f"image_{key}": stated[key] for key in ("mean", "std") if key in stated}
        return _normalised("timm", layers, processor)
    if "model_type" not in config:
        raise AroError(f"The {CONFIG} of {files.name} is neither transformers' nor timm's.")
    found = files.document("preprocessor_config.json")
    if found is None:
        found = (files.document("processor_config.json") or {}).get("image_processor")
    if found is None:
        logging.getLogger(__name__).warning(
            "%s has no preprocessor_config.json, so images are normalised as is usual for its kind.", files.name
        )
    return _normalised("transformers", config, _USUAL_PROCESSORS.get(config["model_type"], {}) | (found or {}))


def _normalised(library: str, config: dict[str, Any], processor: dict[str, Any]) -> Description:
    values = _IMAGENET | {key: value for key, value in processor.items() if value is not None}
    mean, deviation = (values["image_mean"], values["image_std"]) if values.get("do_normalize", True) else (0, 1)
    white = 255 * (values.get("rescale_factor", 1 / 255) if values.get("do_rescale", True) else 1)
    mean, deviation = ((np.broadcast_to(each, 3) / white).round(8).tolist() for each in (mean, deviation))
    document = {"library": library, "config": config, "mean": mean, "deviation": deviation}
    return msgspec.convert(document, Description)
