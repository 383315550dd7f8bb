"""Pretrained networks as encoders, against their own libraries' outputs."""

import copy
import shutil

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.models._hub import save_for_hf
from transformers import AutoModel, AutoModelForImageClassification

from aro_datasets.errors import AroError
from aro_detector.families.architecture import Architecture
from aro_detector.families.yolo.models.pretrained import download_encoder, load_encoder
from hub_models import require_cached, saved

MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
IMAGES = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
TOKENS = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 56, "patch_size": 14}
STAGES = {"depths": [1] * 4, "hidden_sizes": [8, 16, 24, 32]}
WINDOWS = {"depths": [1, 2, 1, 1], "embed_dim": 8, "num_heads": [1] * 4, "window_size": 4}
NOISE = {"hidden_dropout_prob": 0.5, "drop_path_rate": 0.5}
KINDS = {
    **dict.fromkeys(("vit", "deit", "dinov2", "dinov2_with_registers", "dinov3_vit", "ijepa"), TOKENS),
    "beit": TOKENS | {"use_relative_position_bias": True},
    **{kind: {"vision_config": TOKENS, "text_config": TOKENS | {"vocab_size": 8}} for kind in ("clip", "siglip")},
    **dict.fromkeys(("resnet", "convnext", "convnextv2", "dinov3_convnext"), STAGES),
    **dict.fromkeys(("swin", "swinv2"), WINDOWS),
    "bit": STAGES | {"num_groups": 2, "embedding_size": 8, "hidden_sizes": [32] * 4},
    "pvt_v2": STAGES | {"num_attention_heads": [1] * 4},
    "hgnet_v2": {"stage_num_blocks": [1] * 4, "stage_numb_of_layers": [1] * 4},
}


def encoder_of(name, folder_to_remove=None):
    """Build it as a worker does, from the origin and the tensors alone."""
    origin, tensors = download_encoder(Architecture("yolov5-n", backbone=str(name)))
    if folder_to_remove:
        shutil.rmtree(folder_to_remove)
    encoder = load_encoder(Architecture("yolov5-n", backbone=str(name), origin=origin))
    encoder.load_state_dict(tensors)
    return encoder


def check_training(encoder):
    before = torch.get_rng_state()
    maps = copy.deepcopy(encoder)(IMAGES)
    assert torch.equal(before, torch.get_rng_state())
    assert encoder.strides in ([8, 16, 32], [16] * 4)
    shapes = zip(encoder.widths, encoder.strides, strict=True)
    assert [each.shape for each in maps] == [(2, width, 64 // step, 96 // step) for width, step in shapes]
    sum(each.square().mean() for each in maps).backward()


def as_maps(tokens):
    return [F.layer_norm(each[:, -24:], each.shape[-1:]).mT.unflatten(2, (4, 6)) for each in tokens]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_transformers_network_trains_on_rectangles_without_noise(kind, tmp_path):
    classifies = kind not in ("deit", "dinov3_vit", "dinov3_convnext")
    saved(tmp_path, AutoModelForImageClassification if classifies else AutoModel, kind, **KINDS[kind], **NOISE)
    check_training(encoder_of(tmp_path, tmp_path))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_vit", {"drop_path_rate": 0.5}),
        ("vit_small_patch14_reg4_dinov2", {"depth": 2, "embed_dim": 24, "img_size": 56}),
        ("deit_tiny_distilled_patch16_224", {"depth": 4}),
        ("vit_small_patch16_dinov3", {"depth": 4, "embed_dim": 48}),
        ("swin_tiny_patch4_window7_224", {"depths": [2, 2, 2, 2], "embed_dim": 12}),
        ("test_convnext", {}),
    ],
)
def test_each_kind_of_timm_network_does_too(name, arguments, tmp_path):
    network = timm.create_model(name, num_classes=3, **arguments)
    save_for_hf(network, tmp_path, model_args=arguments, safe_serialization=True)
    encoder = encoder_of(tmp_path, tmp_path)
    check_training(encoder)
    assert torch.equal(next(encoder.parameters()), next(network.parameters()))


def test_a_transformers_pyramid_gives_its_librarys_maps_under_its_own_normalisation(tmp_path):
    network = saved(tmp_path, AutoModelForImageClassification, "resnet", **STAGES)
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [0.1, 0.2, 0.3], "image_std": 0.5}')
    pixels = (IMAGES - torch.tensor([0.1, 0.2, 0.3])[:, None, None]) / 0.5
    expected = network(pixels, output_hidden_states=True).hidden_states[-3:]
    torch.testing.assert_close(encoder_of(tmp_path).eval()(IMAGES), list(expected))


def test_resnet_gives_timms_own_maps_with_the_keys_of_older_weights():
    encoder = encoder_of(require_cached("timm/resnet18.a1_in1k")).eval()
    reference = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()
    torch.testing.assert_close(encoder(IMAGES), reference((IMAGES - MEAN) / DEVIATION)[-3:])
    keys = {"mean", "deviation", *reference.state_dict(prefix="body.")}
    without_origin = load_encoder(Architecture("yolov5-n", backbone="timm/resnet18.a1_in1k"))
    assert set(encoder.state_dict()) == keys == set(without_origin.state_dict())


def test_dinov2_gives_its_librarys_tokens_as_channels_last_maps():
    maps = encoder_of(require_cached("hf/facebook/dinov2-small"))(IMAGES)
    reference = AutoModel.from_pretrained("facebook/dinov2-small", local_files_only=True)
    pixels = (F.interpolate(IMAGES, (56, 84), mode="bilinear") - MEAN) / DEVIATION
    expected = as_maps(reference(pixels, output_hidden_states=True).hidden_states[3::3])
    torch.testing.assert_close(maps, expected, atol=1e-4, rtol=0)
    assert all(each.is_contiguous(memory_format=torch.channels_last) for each in maps)


def test_a_timm_transformer_gives_its_librarys_tokens(tmp_path):
    arguments = {"depth": 8, "embed_dim": 24}
    network = timm.create_model("vit_tiny_patch16_224", dynamic_img_size=True, **arguments)
    save_for_hf(network, tmp_path, model_args=arguments, safe_serialization=True)
    expected = as_maps(network.get_intermediate_layers(IMAGES * 2 - 1, [1, 3, 5, 7]))
    torch.testing.assert_close(encoder_of(tmp_path)(IMAGES), expected)


def test_a_network_without_a_pyramid_is_refused():
    with pytest.raises(AroError, match="strides 8, 16 and 32"):
        load_encoder(Architecture("yolov5-n", backbone="timm/xcit_nano_12_p16_224"))
