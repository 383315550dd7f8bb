import copy

import pytest
import torch
from torch import nn

from aro_detector.engine.optimizer import FlatOptimizer
from aro_detector.engine.runtime import Runtime
from aro_detector.engine.step import learning_rate_share
from aro_detector.families.architecture import Architecture
from aro_detector.families.detector import ParameterGroups, build_model
from aro_detector.families.yolo import MODEL_NAMES

LR = torch.tensor(0.01)


def setup(rule, precision="fp32", weight_decay=0.0, shape=(8, 16)):
    torch.manual_seed(0)
    layers = [nn.Conv2d(*shape, 1, bias=False), nn.BatchNorm2d(shape[1]), nn.SiLU(), nn.Conv2d(shape[1], 2, 3)]
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    twin = copy.deepcopy(model)
    model.parameter_groups = lambda: ParameterGroups([model[0].weight], [model[3].weight])
    model.max_gradient_norm = 10
    hyper = {"momentum": torch.tensor(0.9), "weight_decay": torch.tensor(weight_decay), "ema": torch.tensor(0.5)}
    return model, twin, FlatOptimizer(model, rule, Runtime(torch.device("cpu"), 1, precision)), hyper


@pytest.mark.parametrize(("rule", "precision"), [("sgd", "fp32"), ("adamw", "fp32"), ("adamw", "fp16")])
def test_updates_equal_torchs_own(rule, precision):
    model, twin, optimizer, hyper = setup(rule, precision, 0.0 if rule == "sgd" else 0.3)
    groups = [{"params": [twin[0].weight, twin[3].weight]}]
    groups.append({"params": [*twin[1].parameters(), twin[3].bias], "weight_decay": 0})
    if rule == "sgd":
        reference = torch.optim.SGD(groups, 0.01, momentum=0.9, nesterov=True)
    else:
        reference = torch.optim.AdamW(groups, 0.01, (0.9, 0.99), weight_decay=0.3)
    for gain in (1, 500, 1, 1):  # The second is clipped.
        x = torch.randn(4, 8, 5, 5)
        optimizer.step(gain * model(x).square().mean(), LR, hyper)
        reference.zero_grad()
        (gain * twin(x).square().mean()).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 10)
        reference.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in MODEL_NAMES if name[-1] in "nsg"])
def test_every_tensor_starts_on_a_16_byte_boundary(name):
    model = build_model(Architecture(name), 2)
    FlatOptimizer(model, "muon", Runtime(torch.device("cpu"), 1, "fp16"))
    assert {tensor.data_ptr() % 16 for tensor in model.state_dict().values()} == {0}


@pytest.mark.parametrize("shape", [(8, 16), (7, 9)])
def test_muon_equals_torchs_own_on_hidden_weights(shape):
    model, twin, optimizer, hyper = setup("muon", shape=shape)
    before = twin[0].weight.detach().flatten(1).clone()
    matrix = nn.Parameter(before.clone())
    reference = torch.optim.Muon([matrix], 0.01, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        loss = model(torch.randn(4, shape[0], 5, 5)).square().mean()
        matrix.grad = torch.autograd.grad(loss, model[0].weight, retain_graph=True)[0].flatten(1)
        optimizer.step(loss, LR, hyper)
        reference.step()
    ours, theirs = model[0].weight.flatten(1) - before, matrix - before
    assert (ours - theirs).norm() < 0.05 * theirs.norm()  # Torch iterates in bf16.


def test_an_overflow_skips_the_step_and_halves_the_scale():
    model, _, optimizer, hyper = setup("muon", "fp16", 0.3)
    optimizer.step(model(torch.randn(4, 8, 5, 5)).square().mean(), LR, hyper)
    loss = model(torch.randn(4, 8, 5, 5)).square().mean() * 1e38
    before = copy.deepcopy(optimizer.state)
    optimizer.step(loss, LR, hyper)
    assert all(
        torch.equal(optimizer.state[key], before[key]) for key in ("weights", "momentum", "variance", "updates")
    )
    assert optimizer.state["loss_scale"] == before["loss_scale"] / 2


def test_the_average_spans_its_share_of_the_steps():
    model, _, optimizer, hyper = setup("sgd")
    history = []
    for _ in range(4):
        optimizer.step(model(torch.randn(4, 8, 5, 5)).square().mean(), LR, hyper)
        history.append(optimizer.state["weights"].clone())
    torch.testing.assert_close(optimizer.state["average"], history[1] / 6 + history[2] / 3 + history[3] / 2)


@pytest.mark.parametrize(
    ("progress", "warmup", "share"), [(0.05, 0.2, 0.25), (0.2, 0.2, 1), (0.6, 0.2, 0.55), (1, 0.2, 0.1), (0, 0, 1)]
)
def test_the_schedule(progress, warmup, share):
    assert learning_rate_share(*torch.tensor([progress, warmup, 0.1])).item() == pytest.approx(share)
