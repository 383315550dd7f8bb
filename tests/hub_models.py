"""Pretrained networks for tests: real ones from the cache, and tiny random ones in folders."""

import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache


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
