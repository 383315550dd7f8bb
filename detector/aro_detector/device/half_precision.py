"""Whether a device computes another library's model correctly in fp16."""

import copy

import torch
from torch import Tensor, nn

_TOLERANCE = 0.02
_IMAGES = (4, 3, 256, 256)


def convolutions_agree_in_fp16(model: nn.Module) -> bool:
    """Whether each convolution gives in fp16 what it does in fp32.

    Both get the same input, so that rounding does not add up through an untrained model. The model and the random
    state are left as they were.
    """
    model, device = copy.deepcopy(model).train(), next(model.parameters()).device
    agreed: list[bool] = []

    def compare(convolution: nn.Module, inputs: tuple[Tensor, ...], exact: Tensor) -> None:
        with torch.autocast(device.type, torch.float16):
            half = convolution.forward(*inputs)
        # Values near zero may underflow.
        agreed.append(bool((half - exact).abs().max() <= _TOLERANCE * exact.abs().max() + 1e-4))

    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_hook(compare)
    with torch.no_grad():
        model(torch.rand(_IMAGES, generator=torch.Generator().manual_seed(0)).to(device))
    return all(agreed)
