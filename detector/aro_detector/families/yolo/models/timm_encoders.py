"""timm's networks as encoders."""

from torch import Tensor, nn

from aro_datasets.errors import AroError
from aro_detector.families.pretrained import timm_networks
from aro_detector.families.pretrained.description import Description
from aro_detector.families.yolo.models.blocks import for_padded_pool
from aro_detector.families.yolo.models.encoders import Encoder, TokenEncoder
from aro_detector.families.yolo.models.head import STRIDES


class _Pyramid(Encoder):
    def __init__(self, description: Description, tensors: dict[str, Tensor] | None) -> None:
        any_size = {}
        if timm_networks.is_in(description, "swin_transformer", "swin_transformer_v2"):
            any_size = {"strict_img_size": False, "always_partition": True}
        body = timm_networks.create(description, tensors, features_only=True, **any_size)
        deepest = {stride: index for index, stride in enumerate(body.feature_info.reduction())}
        if not set(STRIDES) <= set(deepest):
            raise ValueError("it has no maps at strides 8, 16 and 32. Choose one such as timm/resnet18.a1_in1k.")
        picked = [deepest[stride] for stride in STRIDES]
        widths = [body.feature_info.channels()[index] for index in picked]
        super().__init__(body, description, widths, list(STRIDES))
        self.picked = picked
        self._channels_last = str(getattr(body, "output_fmt", "NCHW")).endswith("NHWC")
        for module in body.modules():
            if isinstance(module, nn.AvgPool2d) and module.padding not in (0, (0, 0)):
                module.register_forward_pre_hook(lambda _, inputs: for_padded_pool(*inputs))

    def forward(self, images: Tensor) -> list[Tensor]:
        try:
            maps = self.body(self.normalised(images))
        except AssertionError as error:
            raise AroError(
                f"The backbone takes only some sizes of image. {error} Give another --imgsz or --backbone."
            ) from error
        return [maps[index].permute(0, 3, 1, 2) if self._channels_last else maps[index] for index in self.picked]


class _Tokens(TokenEncoder):
    def __init__(self, description: Description, tensors: dict[str, Tensor] | None) -> None:
        options = {"features_only": True, "out_indices": 1, "dynamic_img_size": True}
        body = timm_networks.create(description, tensors, **options).model
        super().__init__(body, description, body.embed_dim, len(body.blocks), body.patch_embed.patch_size[0])

    def tokens(self, pixels: Tensor) -> list[Tensor]:
        depths = sorted(set(self.depths))
        indices = [depth - 1 for depth in depths]
        found = self.body.forward_intermediates(pixels, indices, output_fmt="NLC", intermediates_only=True)
        return [found[depths.index(depth)] for depth in self.depths]


def timm_encoder(description: Description, tensors: dict[str, Tensor] | None) -> Encoder:
    plain = timm_networks.is_in(description, "vision_transformer", "deit", "eva")
    return (_Tokens if plain else _Pyramid)(description, tensors)
