"""Builds timm's networks without the hub. Importing it takes seconds."""

import difflib
import re
from typing import Any

import timm
import torch
from timm.models import get_pretrained_cfg, is_model_in_modules
from torch import Tensor

from aro_datasets.errors import AroError
from aro_detector.families.pretrained.description import Description
from aro_detector.families.pretrained.files import WEIGHTS
from aro_detector.families.pretrained.names import PLAIN_NAME

_SOURCES_AND_NOISE = re.compile("pretrained|checkpoint|cache|file|path|drop")
"""Arguments that would read something, or add randomness."""


def known(name: object) -> str:
    """Return the name if timm has such a network. It would take other forms as an address."""
    if not (isinstance(name, str) and re.fullmatch(PLAIN_NAME, name) and timm.is_model(name)):
        raise _unknown(name)
    return name


def _unknown(name: object) -> AroError:
    nearest = difflib.get_close_matches(str(name), timm.list_pretrained(), n=1)
    hint = f"Did you mean timm/{nearest[0]}?" if nearest else "Try timm/resnet18.a1_in1k."
    return AroError(f"timm has no model {name!r}. {hint}")


def _registered(name: str) -> Any:
    try:
        return get_pretrained_cfg(known(name))
    except RuntimeError as error:  # The tag after the dot is unknown.
        raise _unknown(name) from error


def described(name: str) -> Description:
    """The description of a network in timm's own list."""
    entry = _registered(name)
    return Description("timm", {"architecture": name}, entry.mean, entry.std)


def hub_location(name: str) -> tuple[str, str]:
    """The repository and the safetensors file of a network in timm's own list."""
    entry = _registered(name)
    if not entry.hf_hub_id:
        raise AroError(f"timm/{name} has no weights on the Hugging Face hub. Choose one of huggingface.co/timm.")
    stem = (entry.hf_hub_filename or WEIGHTS).rpartition(".")[0].replace("pytorch_", "")
    return entry.hf_hub_id, f"{stem}.safetensors"


def is_in(description: Description, *modules: str) -> bool:
    """Whether one of these modules of timm defines the network."""
    return is_model_in_modules(known(description.config.get("architecture")), modules)


def create(description: Description, tensors: dict[str, Tensor] | None, **options: Any) -> Any:
    """Make the network, with random weights or a checkpoint's."""
    name = known(description.config.get("architecture"))
    stated = description.config.get("model_args", {}).items()
    options = {key: value for key, value in stated if _is_plain(key, value)} | options
    if tensors is None:
        return timm.create_model(name, **options)
    # A classifier of any size is left out, and timm then passes over missing tensors too. Those stay random.
    source = {"state_dict": tensors, "num_classes": -1}
    first, second = (timm.create_model(name, True, pretrained_cfg_overlay=source, **options) for _ in range(2))
    for (key, one), other in zip(first.named_parameters(), second.parameters(), strict=True):
        if not torch.equal(one, other):
            raise ValueError(f"its weights lack {key}")
    return first


def _is_plain(key: str, value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    plain = (isinstance(each, int | float) or re.fullmatch(r"\w*", str(each)) for each in items)
    return all(plain) and not _SOURCES_AND_NOISE.search(key)
