"""Counts a model's arithmetic with torch's formulas, in which a multiply-add is two operations."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_SAME_WORK = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: torch.ops.aten._scaled_dot_product_flash_attention
}
"""Torch has no formula for its attention on a CPU."""


class FlopCounter(TorchDispatchMode):
    """Gives the total of torch's `FlopCounterMode`, which takes most of a second to import the compiler."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if formula := flop_registry.get(_SAME_WORK.get(function.overloadpacket, function.overloadpacket)):
            self.flops += formula(*args, **kwargs or {}, out_val=result)
        return result


def gflops(model: torch.nn.Module, imgsz: int, device: torch.device) -> float:
    """The work on one square image."""
    with FlopCounter() as counter:
        model(torch.zeros(1, 3, imgsz, imgsz, device=device))
    return counter.flops / 1e9
