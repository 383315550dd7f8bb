"""`torch.compile`: when it repays its minutes, and how it is kept repeatable."""

import importlib.util
import os
import shutil
from collections.abc import Callable

import torch
from torch import Tensor

from aro_datasets.cache import cache_folder

_BREAK_EVEN_PIXELS = 500_000 * 640**2
"""At size n: two minutes of compiling against an estimated 0.25 ms saved on each 640 px image."""
_RELATIVE_COST = {"n": 1, "s": 2, "g": 2, "m": 3, "l": 4}
_MAX_SHAPES = 4096


def repays(device: torch.device, size: str, pixels: float) -> bool:
    """`pixels` is all that this device will train on. On a CPU, compiled code gains too little."""
    long_enough = pixels * _RELATIVE_COST[size] >= _BREAK_EVEN_PIXELS
    return long_enough and device.type == "cuda" and _triton_works(device)


def keep_compiled_code_on_the_node() -> None:
    """Torch's own choice is the temporary folder, which a restart empties."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "compiled"))


def compiled(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    # Inductor would otherwise choose between reductions by timing them, and their rounding differs.
    fast = torch.compile(function, fullgraph=True, dynamic=False, options={"deterministic": True})
    limits = dict.fromkeys(["recompile_limit", "accumulated_recompile_limit"], _MAX_SHAPES)
    return torch._dynamo.config.patch(limits)(fast)


def _triton_works(device: torch.device) -> bool:
    """It builds its launchers with the C compiler, and supports Ampere and later."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return (
        bool(compiler and importlib.util.find_spec("triton")) and torch.cuda.get_device_capability(device)[0] >= 8
    )
