"""Confines mixed precision to some of a network's modules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


@contextmanager
def autocast_only(modules: Sequence[nn.Module], device_type: str) -> Iterator[None]:
    """Let the present autocast hold only inside these modules, which then give their outputs in fp32."""
    if not torch.is_autocast_enabled(device_type):
        yield
        return
    dtype = torch.get_autocast_dtype(device_type)

    def lowered(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, dtype):
            outputs = forward(*args, **kwargs)
        return tree_map_only(Tensor, lambda each: each.float() if each.dtype == dtype else each, outputs)

    for module in modules:
        module.forward = partial(lowered, module.forward)
    try:
        with torch.autocast(device_type, enabled=False):
            yield
    finally:
        for module in modules:
            del module.forward
