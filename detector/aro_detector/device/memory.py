"""A device's free memory, and one error for running out of it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from aro_datasets.host.machine import available_memory

_CUDA_ALLOCATION_FAILED = 2
"""cudaErrorMemoryAllocation, from what CUDA allocates past torch: a context, a graph or pinned memory."""


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()


@contextmanager
def as_memory_error() -> Iterator[None]:
    """Turns torch's errors for a full device into a MemoryError that names the remedy."""
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError) as error:
        code = getattr(error, "error_code", 0)
        if isinstance(error, torch.AcceleratorError) and code != _CUDA_ALLOCATION_FAILED:
            raise
        raise MemoryError(f"Use a smaller --batch or --imgsz, or a smaller model. {error}") from None
