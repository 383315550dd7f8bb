"""CUDA graphs and lanes, imitated on the CPU."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from aro_detector.device.lanes import Lane


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it replays operations on the same tensors, and runs none of the Python between them."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        # These would wait for a GPU, or copy from the host.
        assert function.__name__.split(".")[0] not in {"_local_scalar_dense", "nonzero", "lift_fresh"}
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.operations.append((function, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, result in self.operations:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.data.copy_(new)


def recorded(lane, work):
    with Recording() as recording:
        result = work()
    return lambda: recording.replay() or result


def imitate(monkeypatch):
    plain = Lane.__init__

    def with_thread(lane, device=None):
        plain(lane, device)
        lane._thread = ThreadPoolExecutor(1)

    monkeypatch.setattr(Lane, "__init__", with_thread)
    monkeypatch.setattr(Lane, "captured", recorded)
