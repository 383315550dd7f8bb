"""The position embeddings of a pretrained vision transformer."""

import re

from torch import nn

_POSITIONS = re.compile("pos_embed|position_embedding|position_bias_table")


def freeze_positions(network: nn.Module) -> None:
    """Keep them as they are. They are interpolated, and on CUDA that has no repeatable gradient."""
    for name, parameter in network.named_parameters():
        if _POSITIONS.search(name):
            parameter.requires_grad_(False)
