"""Pretrained networks for tests: real ones from the cache, and tiny random ones in folders."""

import copy
import hashlib
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants, try_to_load_from_cache

_TINY = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4, "layer_type": "basic"},
    "dinov2": {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1, "image_size": 56},
}


def require_cached(name):
    """Skip unless `.ci/run`, or any use of the model, has downloaded it."""
    if not isinstance(try_to_load_from_cache(name.removeprefix("hf/"), "model.safetensors"), str):
        pytest.skip(f"{name} is not in the Hugging Face cache. Train with it once, or run .ci/run.")
    return name


def saved(folder, auto_class, kind, **values):
    """Save a random network as its library does, and return it."""
    torch.manual_seed(0)
    network = auto_class.from_config(transformers.AutoConfig.for_model(kind, **values)).eval()
    network.save_pretrained(folder)
    return network


_RESNET = {"depths": [1] * 4, "hidden_sizes": [16, 16, 32, 32], "embedding_size": 16, "layer_type": "basic"}
_DECODER = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 64, "num_queries": 8, "dropout": 0.1}
_ENCODER = {"encoder_layers": 1, "encoder_ffn_dim": 64, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
_HYBRID = {
    **_DECODER,
    **_ENCODER,
    "backbone_config": {"model_type": "rt_detr_resnet", **_RESNET, "out_indices": [2, 3]},
    "freeze_backbone_batch_norms": False,
    "encoder_in_channels": [16, 32],
    "feat_strides": [8, 16],
    "encode_proj_layers": [1],
    "encoder_hidden_dim": 32,
    "decoder_in_channels": [32, 32],
    "num_feature_levels": 2,
    "num_denoising": 10,
    "initializer_range": 0.1,
}
_WINDOWED = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_windows": 2,
    "patch_size": 16,
}
DETECTORS = {
    "d_fine": _HYBRID | {"depth_mult": 0.34, "max_num_bins": 8},
    "rt_detr": _HYBRID,
    "rt_detr_v2": _HYBRID | {"decoder_n_levels": 2},
    "rf_detr": {
        **_DECODER,
        "backbone_config": {"model_type": "rf_detr_dinov2", **_WINDOWED, "image_size": 48, "out_indices": [1, 2]},
        "decoder_self_attention_heads": 2,
        "decoder_cross_attention_heads": 2,
        "c2f_num_blocks": 1,
        "group_detr": 2,
    },
    "detr": {
        **_DECODER,
        **_ENCODER,
        "backbone_config": {"model_type": "resnet", **_RESNET, "out_indices": [3]},
        "init_std": 0.3,
    },
}
"""Tiny configurations of each kind of hub detector."""


def saved_detector(folder, kind, **values):
    """Save a random detector of five classes with its image processor's config, and return it."""
    values = copy.deepcopy(DETECTORS[kind]) | {"num_labels": 5} | values
    network = saved(folder, transformers.AutoModelForObjectDetection, kind, **values)
    (folder / "preprocessor_config.json").write_text("{}")
    return network


def tiny_backbone(folder, kind="resnet", **values):
    """Save a whole folder for `--backbone`, and return the network."""
    network = saved(folder, transformers.AutoModel, kind, **_TINY[kind] | values)
    (folder / "preprocessor_config.json").write_text("{}")
    return network


def put_in_cache(name, kind="resnet", **values):
    """Make a tiny network the latest download of `name`, and return its commit. Redirect the cache first."""
    repository = Path(constants.HF_HUB_CACHE, "models--" + name.removeprefix("hf/").replace("/", "--"))
    commit = hashlib.sha1(repr((kind, values)).encode()).hexdigest()
    tiny_backbone(repository / "snapshots" / commit, kind, **values)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)
    return commit
