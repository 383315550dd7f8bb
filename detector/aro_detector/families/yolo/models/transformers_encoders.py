"""transformers' networks as encoders."""

import inspect
from typing import Any

import transformers
from torch import Tensor

from aro_detector.families.pretrained.description import Description
from aro_detector.families.pretrained.transformers_networks import PLAIN_TRANSFORMERS, PYRAMIDS, config_of, create
from aro_detector.families.yolo.models.encoders import Encoder, TokenEncoder
from aro_detector.families.yolo.models.head import STRIDES


class _Pyramid(Encoder):
    def __init__(self, description: Description, config: Any, tensors: dict[str, Tensor] | None) -> None:
        config.out_features = config.stage_names[-len(STRIDES) :]
        body = create(transformers.MODEL_FOR_BACKBONE_MAPPING[type(config)], config, tensors)
        super().__init__(body, description, list(body.channels), list(STRIDES))

    def forward(self, images: Tensor) -> list[Tensor]:
        return list(self.body(self.normalised(images)).feature_maps)


class _Tokens(TokenEncoder):
    def __init__(self, description: Description, config: Any, tensors: dict[str, Tensor] | None) -> None:
        network_class = transformers.MODEL_MAPPING[type(config)]
        body = create(network_class, config, tensors, **_accepted(network_class, add_pooling_layer=False))
        super().__init__(body, description, config.hidden_size, config.num_hidden_layers, config.patch_size)
        self._options = _accepted(body.forward, interpolate_pos_encoding=True)

    def tokens(self, pixels: Tensor) -> list[Tensor]:
        states = self.body(pixels, output_hidden_states=True, **self._options).hidden_states
        return [states[depth] for depth in self.depths]


def _accepted(function: Any, **options: bool) -> dict[str, bool]:
    return {name: value for name, value in options.items() if name in inspect.signature(function).parameters}


def transformers_encoder(description: Description, tensors: dict[str, Tensor] | None) -> Encoder:
    document = description.config
    if (kind := document.get("model_type")) in ("clip", "siglip"):
        document = document["vision_config"] | {"model_type": f"{kind}_vision_model"}
    config = config_of(document, sorted(PLAIN_TRANSFORMERS + PYRAMIDS), "a backbone")
    return (_Pyramid if config.model_type in PYRAMIDS else _Tokens)(description, config, tensors)
