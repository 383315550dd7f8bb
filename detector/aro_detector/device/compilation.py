"""`torch.compile`: when it repays its minutes, and how it is kept repeatable."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from aro_datasets.storage.cache import cache_folder

_BREAK_EVEN_PIXELS = 500_000 * 640**2
"""At size n: two minutes of compiling against an estimated 0.25 ms saved on each 640 px image."""
_OLDEST_FOR_TRITON = 8, 0
_DYNAMO = {"recompile_limit": 4096, "accumulated_recompile_limit": 4096}
"""Each batch size counts as a recompilation."""


class CompilingError(Exception):
    """The compiler failed. The step itself may be sound."""


def repays(device: torch.device, relative_cost: float, pixels: float) -> bool:
    """Whether compiling saves time over the `pixels` that this device will train on. On a CPU it never does."""
    long_enough = pixels * relative_cost >= _BREAK_EVEN_PIXELS
    return long_enough and device.type == "cuda" and torch.cuda.get_device_capability(device) >= _OLDEST_FOR_TRITON


def keep_compiled_code_on_the_node() -> None:
    """Put compiled code in the node cache. Torch would use the temporary folder, which a restart empties."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "compiled"))


def compile_now(step: Callable[[], None]) -> None:
    """Run a step that holds compiled code. Its backward graph is compiled only when it is first needed."""
    from torch._dynamo.exc import TorchDynamoException  # Importing it takes a second.

    try:
        step()
    except TorchDynamoException as error:
        raise CompilingError(str(error).strip().partition("\n")[0][:300]) from error


def compiled(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Compile a function so that its results are repeatable."""
    # Inductor would otherwise choose between reductions by timing them, and their rounding differs.
    fast = torch.compile(function, dynamic=False, options={"deterministic": True})
    return torch._dynamo.config.patch(_DYNAMO)(fast)
