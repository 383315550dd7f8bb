"""Makes a hub detector from a checkpoint, or from the description that a weights file keeps."""

import inspect
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from aro_datasets.errors import AroError
from aro_detector.families.architecture import Architecture, Origin
from aro_detector.families.hub.detector import HubDetector
from aro_detector.families.pretrained.description import Description
from aro_detector.families.pretrained.libraries import quietly
from aro_detector.families.pretrained.reading import read_checkpoint
from aro_detector.families.pretrained.transformers_networks import config_of, create

KINDS = "d_fine", "detr", "rf_detr", "rt_detr", "rt_detr_v2"
_TRIED_SIZE = 64, 96


def build_detector(architecture: Architecture, class_count: int) -> HubDetector:
    """Build the detector with random weights. It reads neither the hub nor a folder."""
    description = Description.of(architecture.origin, architecture.model)
    with quietly(architecture.model):
        config = _config(description)
        config.num_labels = class_count
        config.tie_word_embeddings = False  # Tied, the decoder's layers would share one head.
        return HubDetector(_network(config, None), description, architecture.frozen)


def download_detector(name: str, revision: str | None) -> tuple[Origin, dict[str, Tensor]]:
    """Read a detector. Returns the origin for `build_detector`, and its state dict less the class layers."""
    checkpoint = read_checkpoint(name, revision)
    description = checkpoint.description
    if description.library == "timm":
        raise AroError(f"{name} is a backbone, not a detector. Give it as --backbone.")
    with quietly(name), torch.no_grad():
        detector = HubDetector(_network(_config(description), checkpoint.tensors), description, frozen=False)
        detector.eval()(torch.zeros(1, 3, *_TRIED_SIZE))  # Some faults of a config show only now.
    tensors = {key: each for key, each in detector.state_dict().items() if not detector.is_dataset_specific(key)}
    return description.origin(checkpoint.revision), tensors


def _config(description: Description) -> Any:
    """The library's config, for images of any size, and without dropout."""
    config = config_of(description.config, KINDS, "a detector")
    config.anchor_image_size = config.eval_size = None
    config._attn_implementation = "eager"  # The fused kernels' gradients vary from run to run.
    for each in (config, config.backbone_config):
        for key in [key for key, value in vars(each).items() if "drop" in key and type(value) in (int, float)]:
            setattr(each, key, 0.0)
    return config


def _network(config: Any, tensors: dict[str, Tensor] | None) -> nn.Module:
    network = create(transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING[type(config)], config, tensors)
    for name in ("class_embed", "bbox_embed"):
        if hasattr(network, name) and hasattr(network.model.decoder, name):
            delattr(network, name)  # The decoder's own are the ones that run.
    for module in network.modules():
        # A tensor in the library's caches could be read on one CUDA stream while another still fills it.
        for name in [name for name in vars(type(module)) if name.startswith("_cached_")]:
            setattr(module, name, inspect.unwrap(getattr(module, name)))
        if type(module).__name__.endswith("FrozenBatchNorm2d"):
            module.forward = partial(_frozen_norm, module)
    return network


def _frozen_norm(layer: Any, maps: Tensor) -> Tensor:
    """The library's frozen norm in one pass. Its own takes two, and turns bf16 maps into fp32."""
    return F.batch_norm(maps, layer.running_mean, layer.running_var, layer.weight, layer.bias)
