"""Counting a model's arithmetic. Torch's own counter imports its compiler, which takes over a second."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode


class FlopCounter(TorchFunctionMode):
    """Counts convolutions and matrix products, with a multiply-add as two."""

    flops = 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function.__name__ == "conv2d":
            self.flops += 2 * result.numel() * args[1][0].numel()
        elif function.__name__ in ("matmul", "linear"):
            self.flops += 2 * result.numel() * args[0].shape[-1]
        return result
