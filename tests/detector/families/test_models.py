import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from aro_detector.families.architecture import Architecture
from aro_detector.families.detector import build_model
from aro_detector.families.yolo import MODEL_NAMES, PARTS
from aro_detector.families.yolo.models.blocks import Foldable, FReLU, PoolPyramid, SimAM, drop_blocks, hashed_noise
from aro_detector.families.yolo.models.necks import BiFPNLayer, WeightedFusion
from aro_detector.inference.flops import FlopCounter


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def parameter_count(model):
    return sum(each.numel() for each in model.parameters())


@pytest.mark.parametrize(
    ("name", "classes", "count", "tolerance"),
    [
        ("yolov5-n", 80, 1_872_157, 0),
        ("yolov5-s", 80, 7_235_389, 0),
        ("yolov5-m", 80, 21_190_557, 0),
        ("yolov5-l", 80, 46_563_709, 0),
        ("yolov5-lite-s", 80, 1_649_853, 0),
        ("yolov5-lite-g", 80, 5_574_845, 0),
        ("yolov5-lite-s", 4, 1_547_025, 0),
        ("yolov5-lite-g", 4, 5_486_609, 0),
        ("msff-lite-s", 80, 1_432_930, 0.1),
        ("msff-lite-g", 80, 5_740_690, 0.1),
    ],
)
def test_parameter_counts_are_the_published_ones(name, classes, count, tolerance):
    assert abs(parameter_count(build_model(Architecture(name), classes)) - count) <= tolerance * count


@pytest.mark.parametrize(
    "architecture", [Architecture("msff-lite-s"), Architecture("wbi-yolosf-n", (), "timm/convnext_femto")]
)
def test_flops_equal_torchs_count(architecture):
    model = build_model(architecture, 3).fused()
    with FlopCounterMode(display=False) as reference, FlopCounter() as ours:
        model(torch.zeros(1, 3, 64, 96))
    assert ours.flops == reference.get_total_flops()


def test_settings_and_hyperparameters_need_no_torch():
    program = """
import sys
sys.modules["torch"] = None
from aro_detector.config.settings import TrainSettings
from aro_detector.training.starting_weights import starting_weights
settings = TrainSettings(model="msff-lite-s", without=("gfpn",), backbone="none")
assert "nms_iou" in settings.hyperparameters and starting_weights(settings) is None
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_without_its_parts_the_lite_detector_is_its_baseline():
    bare = build_model(Architecture("msff-lite-s", PARTS["msff-lite"]), 3)
    torch.testing.assert_close(bare.state_dict(), build_model(Architecture("yolov5-lite-s"), 3).state_dict())


@pytest.mark.parametrize(
    "architecture",
    [
        *(pytest.param(Architecture(name), marks=[pytest.mark.slow] * (name[-1] in "ml")) for name in MODEL_NAMES),
        Architecture("msff-lite-s", ("bfn", "gfpn")),
        Architecture("wbi-yolosf-n", ("bifpn", "frelu", "repconv")),
    ],
    ids=lambda each: each.flags,
)
@torch.no_grad()
def test_fused_equals_unfused(architecture):
    model, images = build_model(architecture, 3).double(), torch.rand(4, 3, 64, 96).double()
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.weight.uniform_(0.5, 1.5)
        norm.bias.normal_(0, 0.2)
        norm.momentum = 1.0
    model(images)
    fused = model.fused()
    expected = model.eval()(images)
    assert expected.shape == (4, 3 * (8 * 12 + 4 * 6 + 2 * 3), 8)
    assert expected.std(0).mean() > 0.01
    torch.testing.assert_close(fused(images), expected)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fused.modules())
    assert not any(isinstance(module, Foldable) for module in fused.modules())
    assert not any(key.startswith("aux") for key in fused.state_dict())


def test_the_auxiliary_loss_reaches_the_backbone_around_the_neck():
    model = build_model(Architecture("wbi-yolosf-n"), 3)
    main, auxiliary = model.training_outputs(torch.rand(2, 3, 64, 64), None, torch.rand(2))
    assert auxiliary.shape == main.shape
    auxiliary.square().sum().backward()
    assert all(each.grad is not None for each in model.backbone.parameters())
    assert all(each.grad is None for each in model.neck.parameters())
    assert sum(isinstance(module, BiFPNLayer) for module in model.modules()) == 3


def test_frelu_is_the_larger_of_input_and_funnel():
    block, x = FReLU(4), torch.randn(2, 4, 5, 5)
    funnel = F.batch_norm(
        F.conv2d(x, block.funnel.conv.weight, padding=1, groups=4), None, None, training=True, eps=1e-3
    )
    torch.testing.assert_close(block(x), torch.maximum(x, funnel))


def test_simam_follows_equations_11_and_12():
    x = torch.randn(2, 3, 4, 5)
    mean, variance = x.mean((2, 3), keepdim=True), x.var((2, 3), keepdim=True)
    energy = 4 * (variance + 1e-4) / ((x - mean) ** 2 + 2 * variance + 2e-4)
    torch.testing.assert_close(SimAM()(x), torch.sigmoid(1 / energy) * x)
    assert SimAM()(torch.ones(1, 1, 1, 1)).isfinite().all()


def test_fusion_follows_equation_9():
    fusion = WeightedFusion(3)
    fusion.weights.data = torch.tensor([1.0, -5.0, 3.0])
    assert fusion([torch.tensor(value) for value in (10.0, 100.0, 2.0)]).item() == pytest.approx(16 / 4.0001)


def test_chained_pools_equal_pools_of_four_sizes():
    x = torch.randn(1, 2, 20, 20)
    assert torch.equal(PoolPyramid()(x), torch.cat([F.max_pool2d(x, k, 1, k // 2) for k in (1, 5, 9, 13)], 1))


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.4])
def test_dropblock_drops_its_rate_in_squares(rate):
    out = drop_blocks(torch.ones(32, 1, 192, 192), torch.tensor(rate), torch.rand(32))
    dropped = (out == 0).float()
    assert dropped.mean().item() == pytest.approx(rate, abs=0.015)
    assert out.mean().item() == pytest.approx(1)
    assert torch.equal(F.max_pool2d(-F.max_pool2d(-dropped, 3, 1, 1), 3, 1, 1), dropped)


def test_hashed_noise_is_uniform_and_unrelated_between_places_and_close_seeds():
    noise = hashed_noise(torch.arange(64) / 2**24, 4096)
    assert (noise.histc(16, 0, 1) / noise.numel() * 16 - 1).abs().max() < 0.03
    for a, b in ((noise[1:], noise[:-1]), (noise[:, 1:], noise[:, :-1]), (noise[:, 64:], noise[:, :-64])):
        assert torch.stack([a.flatten(), b.flatten()]).corrcoef()[0, 1].abs() < 0.01
