"""Makes a training step of the library's network and loss depend on its batch alone."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from aro_detector.families.hub.sampling import OrderedSampling


class Repeatable(TorchFunctionMode):
    """While it is entered, it replaces this thread's calls whose results would vary.

    The denoising queries' noise follows `seeds`, alike on every device, since torch's generator is shared with the
    trainings in other threads. Two operations whose CUDA kernels add in no fixed order are done another way.
    """

    def __init__(self, seeds: Tensor) -> None:
        super().__init__()
        self._rng = np.random.default_rng(seeds.cpu().numpy().view(np.uint32).tolist())

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.rand_like:
            return _like(args[0], self._rng.random(args[0].shape, np.float32), **kwargs)
        if function is torch.randint_like:
            like, low, high = args
            return _like(like, self._rng.integers(low, high, tuple(like.shape)), **kwargs)
        if function is F.grid_sample and args[0].is_cuda:
            return OrderedSampling.apply(*args)
        if function is F.cross_entropy and args[0].dim() == 3:
            return function(args[0].mT.flatten(0, 1), args[1].flatten(), **kwargs)
        return function(*args, **kwargs)


def _like(other: Tensor, draws: NDArray[Any], dtype: torch.dtype | None = None) -> Tensor:
    return torch.from_numpy(draws).to(other.device, dtype or other.dtype)
