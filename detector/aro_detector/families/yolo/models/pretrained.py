"""Makes the encoder that an architecture names. Its library is imported only then."""

import torch
from torch import Tensor

from aro_datasets.errors import AroError
from aro_detector.families.architecture import Architecture, Origin
from aro_detector.families.pretrained.description import Description
from aro_detector.families.pretrained.libraries import quietly
from aro_detector.families.pretrained.names import hub_name
from aro_detector.families.yolo.models.encoders import Encoder

_TRIED_SIZE = 64, 96


def load_encoder(architecture: Architecture) -> Encoder:
    """Build the backbone with random weights. It reads neither the hub nor a folder."""
    name = str(architecture.backbone)
    if not architecture.origin and (on_hub := hub_name(name)) and on_hub.prefix == "timm":
        from aro_detector.families.pretrained.timm_networks import described

        return _encoder(name, described(on_hub.name), None)
    return _encoder(name, Description.of(architecture.origin, name), None)


def download_encoder(architecture: Architecture, revision: str | None = None) -> tuple[Origin, dict[str, Tensor]]:
    """Read the backbone. Returns the origin for `load_encoder`, and the state dict of what that builds."""
    from aro_detector.families.pretrained.reading import read_checkpoint

    name = str(architecture.backbone)
    checkpoint = read_checkpoint(name, revision)
    encoder = _encoder(name, checkpoint.description, checkpoint.tensors)
    if checkpoint.description.library == "transformers":  # Its configs do not state their strides.
        with quietly(name), torch.no_grad():
            shapes = [tuple(each.shape[1:]) for each in encoder.eval()(torch.zeros(1, 3, *_TRIED_SIZE))]
        sizes = ([side // stride for side in _TRIED_SIZE] for stride in encoder.strides)
        if shapes != [(width, *size) for width, size in zip(encoder.widths, sizes, strict=True)]:
            raise AroError(f"{name} has no maps at strides 8, 16 and 32. Choose another backbone.")
    return checkpoint.description.origin(checkpoint.revision), dict(encoder.state_dict())


def _encoder(name: str, description: Description, tensors: dict[str, Tensor] | None) -> Encoder:
    if description.library == "timm":
        from aro_detector.families.yolo.models.timm_encoders import timm_encoder as make
    else:
        from aro_detector.families.yolo.models.transformers_encoders import transformers_encoder as make
    with quietly(name):
        return make(description, tensors)
