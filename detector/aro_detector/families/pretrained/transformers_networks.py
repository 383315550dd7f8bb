"""Builds transformers' networks from untrusted configs, without the hub. Importing it takes seconds."""

import re
from collections.abc import Collection
from typing import Any

import transformers
from torch import Tensor

from aro_datasets.errors import AroError

PLAIN_TRANSFORMERS = (
    *("beit", "clip_vision_model", "deit", "dinov2", "dinov2_with_registers", "dinov3_vit", "ijepa"),
    *("siglip_vision_model", "vit"),
)
PYRAMIDS = (
    *("bit", "convnext", "convnextv2", "dinov3_convnext", "hgnet_v2", "pvt_v2", "resnet"),
    *("rt_detr_resnet", "swin", "swinv2"),
)
_INNER = *PLAIN_TRANSFORMERS, *PYRAMIDS, "rf_detr_dinov2", "timm_backbone"
"""Only listed kinds are built, since the configs of some others fetch their defaults from the hub."""

_DROPPED = re.compile(
    r"_(?!out_).*|.*(implementation|dtype|pretrained.*|remote_code)|.*kernels|kernel_config|auto_map|custom_.*"
    r"|(quantization|per_layer|fusion)_config|transformers_weights|name_or_path|return_dict|output_attentions"
)
"""Entries that name code, kernels or other files, or that change what a network returns."""
_MAY_BE_NEW = re.compile(r"hidden_states_norms|mask_token|num_batches_tracked|pooler")
"""What a classifier's checkpoint lacks, and a network needs no training for."""


def config_of(document: dict[str, Any], kinds: Collection[str], use: str) -> Any:
    """Make the library's config, if its `model_type` is one of `kinds`."""
    document = _cleaned(document, kinds, use)
    return transformers.CONFIG_MAPPING[document["model_type"]].from_dict(document)


def _cleaned(document: dict[str, Any], kinds: Collection[str], use: str) -> dict[str, Any]:
    if (kind := document.get("model_type")) not in kinds:
        raise AroError(f"A network of the kind {kind!r} cannot be {use}. These can: {', '.join(kinds)}.")
    document = {key: value for key, value in document.items() if not _DROPPED.fullmatch(key)}
    if kind == "timm_backbone":
        from aro_detector.families.pretrained import timm_networks

        timm_networks.known(document.get("backbone"))
        return document
    # Older configs name their backbone, and the library would look that name up on the hub.
    named, options = document.pop("backbone", None), document.pop("backbone_kwargs", None) or {}
    inner = document.pop("backbone_config", None)
    if named and not inner:
        if not document.get("use_timm_backbone", True):
            raise AroError(
                f"The network's config takes its backbone from {named!r}, and other repositories are not read. "
                "Load it with transformers, save it with `save_pretrained`, and give that folder."
            )
        inner = {
            "model_type": "timm_backbone",
            "backbone": named,
            "out_indices": options.get("out_indices", [1, 2, 3, 4]),
            "output_stride": options.get("output_stride", 16 if document.get("dilation") else None),
        }
    return document | ({"backbone_config": _cleaned(inner, _INNER, "a backbone")} if inner else {})


def create(network_class: Any, config: Any, tensors: dict[str, Tensor] | None, **options: Any) -> Any:
    """Make a network in fp32, with random weights or a checkpoint's, whose older names the library converts."""
    if tensors is None:
        return network_class(config, **options)
    shows_progress = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        network, report = network_class.from_pretrained(
            None, config=config, state_dict=tensors, dtype="float32", output_loading_info=True, **options
        )
    finally:
        if shows_progress:
            transformers.logging.enable_progress_bar()  # type: ignore[no-untyped-call]
    if missing := sorted(key for key in report["missing_keys"] if not _MAY_BE_NEW.search(key)):
        raise ValueError(f"its weights lack {missing[0]}")
    return network
