"""The size to which images are padded for a network."""

import math
from typing import Any

from aro_detector.data.shapes import Size


def canvas_size(config: Any, height: int, width: int) -> Size:
    """The smallest size that holds such an image and that the network can take.

    All but DETR choose their queries among the places of their feature maps, so they need at least as many.
    """
    if config.model_type == "detr":
        return height, width
    if config.model_type == "rf_detr":  # The library puts its windows together again only for a square.
        patch, windows = config.backbone_config.patch_size, config.backbone_config.num_windows
        least = max(height, width, math.ceil(math.sqrt(config.num_queries)) * patch)
        side = math.ceil(least / (patch * windows)) * patch * windows
        return side, side
    strides = config.feat_strides
    step = max(strides)
    height, width = (math.ceil(side / step) * step for side in (height, width))
    while sum((height // stride) * (width // stride) for stride in strides) < config.num_queries:
        height, width = (height + step, width) if height < width else (height, width + step)
    return height, width
