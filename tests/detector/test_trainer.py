import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from aro_datasets.errors import AroError
from aro_detector.augment import plan_epoch
from aro_detector.data import TrainingData
from aro_detector.evaluation import evaluate
from aro_detector.hyperparameters import HYPERPARAMETERS
from aro_detector.runtime import Runtime, start_runtime
from aro_detector.settings import TrainSettings
from aro_detector.trainer import DivergedError, Trainer
from aro_detector.weights import Weights

CPU = Runtime(torch.device("cpu"), 1, "fp32")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def trainer(data, runtime=CPU, model="wbi-yolosf-n", epochs=1, seed=0, start=None, **values):
    settings = TrainSettings(
        model=model, epochs=epochs, imgsz=64, seed=seed, hyperparameters={"batch": 4} | values
    )
    return Trainer(data, settings, runtime, start)


def outcome(training):
    list(training.epochs())
    return training.curve, training.optimizer.state["average"].double().abs().sum().item()


def step_inputs(device, seed=0):
    picks, draws = plan_epoch(np.random.default_rng(seed), 16, 4)
    return picks[0].to(device), draws[0].to(device), torch.tensor(0.5, device=device)


@pytest.fixture(scope="module")
def usual(data):
    return outcome(trainer(data, epochs=2))


@pytest.mark.parametrize("hyperparameter", HYPERPARAMETERS, ids=lambda each: each.name)
def test_each_hyperparameter_has_an_effect(data, usual, hyperparameter):
    others = hyperparameter.choices or hyperparameter.range[::-1]
    value = next(other for other in others if other != hyperparameter.default)
    assert outcome(trainer(data, epochs=2, **{hyperparameter.name: value})) != usual


def test_the_seed_alone_decides_the_result(data, usual):
    assert outcome(trainer(data, epochs=2, seed=1)) != usual
    assert outcome(trainer(data, epochs=2)) == usual


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_going_on_from_a_checkpoint_changes_nothing(dataset, optimizer):
    runtime = start_runtime()
    data = TrainingData(dataset, 64, runtime.device)
    whole, first, second = (trainer(data, runtime, epochs=2, optimizer=optimizer) for _ in range(3))
    next(first.epochs())
    second.restore(first.checkpoint(), "checkpoint")
    assert outcome(second) == outcome(whole)


@pytest.mark.parametrize("model", ["wbi-yolosf-n", "yolov5-n"])
def test_it_learns_and_its_weights_score_the_same(dataset, model):
    runtime = start_runtime()
    training = trainer(
        TrainingData(dataset, 64, runtime.device), runtime, model, epochs=60, batch=8, mosaic=0.0, scale=0.1
    )
    last = outcome(training)[0][-1]
    weights = Weights.from_bytes(training.weights().to_bytes(), "weights")
    assert evaluate(weights, dataset) == {"map50": last["map50"], "map50_95": last["map50_95"]}
    learned = evaluate(weights, dataset, "train")["map50"]
    assert learned > 0.5
    renamed = dataclasses.replace(weights, classes=[*weights.classes[1:], weights.classes[0]])
    assert evaluate(renamed, dataset, "train")["map50"] < 0.7 * learned


def test_divergence_is_an_error(data):
    with pytest.raises(DivergedError, match="epoch 1"):
        outcome(trainer(data, lr=1e12, weight_decay=1e12))


def test_starting_from_weights(data):
    source = trainer(data)
    outcome(source)
    weights = source.weights()
    same = trainer(data, seed=5, start=weights).model.state_dict()
    torch.testing.assert_close(same, weights.tensors, atol=0, rtol=0)
    other = trainer(data, start=dataclasses.replace(weights, classes=["x", "y", "z"])).model.state_dict()
    changed = [key for key in other if not torch.equal(other[key], weights.tensors[key])]
    assert len(changed) == 12
    assert all("head.outputs" in key for key in changed)
    with pytest.raises(AroError, match="--model wbi-yolosf-n"):
        trainer(data, model="yolov5-n", start=weights)


def test_foreign_and_damaged_weights_are_refused_and_run_no_code(data, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"aro_weights": 1, "model": Payload()}, tmp_path / "foreign.pt")
    flipped = bytearray(trainer(data).weights().to_bytes())
    flipped[len(flipped) // 2] ^= 1
    for content in ((tmp_path / "foreign.pt").read_bytes(), bytes(flipped), b""):
        with pytest.raises(AroError, match="damaged, or is not a weights file"):
            Weights.from_bytes(content, "x.pt")
    assert not (tmp_path / "ran").exists()


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append((str(function), [arg.shape for arg in args if isinstance(arg, torch.Tensor)]))
        return function(*args, **kwargs or {})


def test_the_step_is_the_same_whatever_the_batch_and_hyperparameters(data):
    traces = []
    for seed, values in enumerate([{}, {"mosaic": 0.0, "dropblock": 0.0, "degrees": 20.0}]):
        training, inputs = trainer(data, **values), step_inputs("cpu", seed)
        with Operations() as operations:
            training.step(*inputs)
        traces.append(operations.seen)
    assert traces[0] == traces[1]
    # A tensor made from Python numbers would be a copy from the host on a GPU.
    assert "aten.lift_fresh.default" not in {name for name, _ in traces[0]}


@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
def test_the_step_never_reads_a_value_on_the_host(dataset, optimizer):
    """Meta tensors have no values, and do not mix with the CPU's."""
    data = TrainingData(dataset, 64, torch.device("cpu"))
    assert data.anchors.shape == (3, 3, 2)
    tensors = {
        name: value.to("meta") for name, value in vars(data.train).items() if isinstance(value, torch.Tensor)
    }
    data.train = dataclasses.replace(data.train, **tensors)
    training = trainer(data, Runtime(torch.device("meta"), 1, "fp32"), optimizer=optimizer)
    assert training.step(*step_inputs("meta")).is_meta


@needs_cuda
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_the_step_never_waits_for_cuda(dataset, precision):
    runtime = start_runtime(precision=precision)
    training, inputs = trainer(TrainingData(dataset, 64, runtime.device), runtime), step_inputs("cuda")
    training.step(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = training.step(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_training_needs_neither_ray_nor_boto3(scenes, tmp_path):
    program = "import sys; sys.modules.update(ray=None, boto3=None); from aro_cluster.cli import main; main()"
    arguments = ["train", "--data", scenes, "--out", tmp_path, "--imgsz", "64", "--epochs", "1"]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    assert (tmp_path / "best.pt").exists()
