"""SGD, AdamW and Muon with clipping, loss scaling and a weight average, all on one flat buffer."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from aro_detector.engine.runtime import Runtime
from aro_detector.families.detector import Detector

State = dict[str, Tensor]

_BETA2 = 0.99
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_SCALE_GROWTH = 2 ** (1 / 200)
_ALIGNMENT = 4
"""In floats. cuDNN reads a norm's tensors 16 bytes at a time, and faults off that boundary (pytorch#195186)."""


class _Matrices(NamedTuple):
    """Weights of one shape that lie side by side, and so are one batch of matrices."""

    span: slice
    shape: tuple[int, int, int]


class FlatOptimizer:
    """Moves the model's parameters and norm statistics into `state["weights"]`, and trains them there.

    The order is: hidden matrices by shape, other weights that decay, biases and gains, norm statistics.
    Each tensor is padded with zeros to the alignment. A stored state has no padding.
    """

    def __init__(self, model: Detector, rule: str, runtime: Runtime) -> None:
        self._matmul_dtype = torch.bfloat16 if runtime.precision == "bf16" else torch.float32
        self._scales_loss = runtime.precision == "fp16"
        self._max_norm = model.max_gradient_norm
        groups = model.parameter_groups()
        hidden = sorted(groups.matrices, key=_matrix_shape)
        decayed = dict.fromkeys([*hidden, *groups.decayed])
        trained = (each for each in model.parameters() if each.requires_grad)
        self._parameters: list[Tensor] = list(dict.fromkeys([*decayed, *trained]))
        statistics = [buffer for name, buffer in model.named_buffers() if ".running_" in name]

        tensors = self._parameters + statistics
        weights = torch.zeros(_size(tensors), device=runtime.device)
        self._lengths = [tensor.numel() for tensor in tensors]
        self.decayed_lengths = self._lengths[: len(decayed)]
        """The length of each weight that decays. A stored state's tensors begin with those."""
        held, named = set(tensors), model.state_dict(keep_vars=True).items()
        self.fixed: State = {name: each for name, each in named if each not in held and each.is_floating_point()}
        """The model's tensors that training leaves alone, and that the state therefore lacks."""
        for tensor, view in zip(tensors, _views(weights, tensors), strict=True):
            tensor.data = view.copy_(tensor.detach())
        self._gradient = torch.zeros(_size(self._parameters), device=runtime.device)
        self._gradient_views = _views(self._gradient, self._parameters)
        self._decayed = slice(0, _size(list(decayed)))
        self._pretrained = None
        if slower := set(groups.pretrained):
            marks = [torch.full([_padded(each.numel())], float(each in slower)) for each in self._parameters]
            self._pretrained = torch.cat(marks).to(runtime.device)
        self._hidden = _group_by_shape(hidden)
        self._variance = torch.zeros_like(self._gradient)
        self.state: State = {
            "weights": weights,
            "average": weights.clone(),
            "momentum": torch.zeros_like(self._gradient),
            "updates": weights.new_zeros(()),
            "loss_scale": weights.new_full((), 1024.0 if self._scales_loss else 1.0),
        }
        self.use_rule(rule)

    def use_rule(self, rule: str) -> None:
        """Switch the update rule. No tensor moves, so a step that was captured for another rule stays valid."""
        self._rule = rule
        self._matrices = self._hidden if rule == "muon" else []
        self._adam = slice(self._matrices[-1].span.stop if self._matrices else 0, None)
        self.state["variance"] = self._variance[slice(0) if rule == "sgd" else self._adam]

    def load(self, state: State) -> None:
        for name, tensor in self.state.items():
            tensor.copy_(state[name])

    def stored(self, state: State) -> State:
        """Remove the padding from a state on the host."""
        used = self._used()
        return {name: tensor[used[name]] if name in used else tensor for name, tensor in state.items()}

    def restored(self, stored: State) -> State:
        """The inverse of `stored`."""
        padded = {
            name: torch.zeros(len(used)).masked_scatter_(used, stored[name]) for name, used in self._used().items()
        }
        return stored | padded

    def _used(self) -> State:
        """For each flat tensor of the state, which of its places are not padding."""
        weights = torch.cat([torch.arange(_padded(length)) < length for length in self._lengths])
        trained = weights[: len(self._gradient)]
        variance = trained[len(trained) - len(self.state["variance"]) :]
        return {"weights": weights, "average": weights, "momentum": trained, "variance": variance}

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Gives the model its averaged weights for a while."""
        weights = self.state["weights"]
        live = weights.clone()
        weights.copy_(self.state["average"])
        try:
            yield
        finally:
            weights.copy_(live)

    def step(self, loss: Tensor, lr: Tensor, hyper: Mapping[str, Tensor]) -> None:
        """Take one step down the loss.

        A step whose gradient overflowed is skipped by arithmetic, since a branch would wait for the device.
        """
        state = self.state
        gradients = torch.autograd.grad(loss * state["loss_scale"], self._parameters, materialize_grads=True)
        with torch.no_grad():
            torch._foreach_copy_(self._gradient_views, gradients)
            gradient = self._gradient.div_(state["loss_scale"])
            norm = torch.linalg.vector_norm(gradient)
            sound = norm.isfinite()
            gradient.nan_to_num_(0, 0, 0).mul_(torch.where(sound, (self._max_norm / norm).clamp(max=1), 0))
            if self._scales_loss:
                state["loss_scale"].mul_(torch.where(sound, _SCALE_GROWTH, 0.5))
            state["updates"].add_(sound)
            update = self._update(gradient, hyper["momentum"], sound)
            weights = state["weights"]
            update[self._decayed].addcmul_(weights[self._decayed], hyper["weight_decay"])
            if self._pretrained is not None:
                update.addcmul_(update * self._pretrained, hyper["backbone_lr"] - 1)
            weights[: len(update)].addcmul_(update, -lr * sound)
            state["average"].lerp_(weights, 1 / (hyper["ema"] * state["updates"]).clamp(min=1))

    def _update(self, gradient: Tensor, beta: Tensor, sound: Tensor) -> Tensor:
        momentum = self.state["momentum"].lerp_(gradient, (1 - beta) * sound)
        update = torch.lerp(gradient, momentum, beta)  # Nesterov's look-ahead.
        if self._rule == "sgd":
            return update / (1 - beta)
        count = self.state["updates"].clamp(min=1)
        variance = self.state["variance"].lerp_(gradient[self._adam].square(), (1 - _BETA2) * sound)
        update[self._adam] = (
            momentum[self._adam] / (1 - beta**count) / ((variance / (1 - _BETA2**count)).sqrt() + 1e-8)
        )
        for span, shape in self._matrices:
            matrices = update[span].view(shape[0], -1)[:, : shape[1] * shape[2]].view(shape)
            # This factor gives the update AdamW's usual size, so that one learning rate serves both.
            matrices.copy_(orthogonalise(matrices.to(self._matmul_dtype))).mul_(0.2 * math.sqrt(max(shape[1:])))
        return update


def orthogonalise(matrices: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration: keeps the singular vectors, and takes the singular values to about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _matrix_shape(weight: Tensor) -> tuple[int, int]:
    return len(weight), weight[0].numel()


def _padded(length: int) -> int:
    return math.ceil(length / _ALIGNMENT) * _ALIGNMENT


def _size(tensors: Sequence[Tensor]) -> int:
    return sum(_padded(tensor.numel()) for tensor in tensors)


def _views(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Parts of `flat` with the tensors' shapes and strides, which keeps them channels-last."""
    parts = flat.split([_padded(tensor.numel()) for tensor in tensors])
    return [part.as_strided(tensor.shape, tensor.stride()) for part, tensor in zip(parts, tensors, strict=True)]


def _group_by_shape(weights: Sequence[Tensor]) -> list[_Matrices]:
    groups, start = [], 0
    for shape, members in itertools.groupby(weights, _matrix_shape):
        count = len(list(members))
        groups.append(_Matrices(slice(start, start + count * _padded(math.prod(shape))), (count, *shape)))
        start = groups[-1].span.stop
    return groups
