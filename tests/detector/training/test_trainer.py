import dataclasses
import os
import subprocess
import sys
import threading

import pytest
import torch

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.errors import AroError
from aro_datasets.synthetic import generate
from aro_detector.config.hyperparameters import hyperparameters_of
from aro_detector.data.loading import TrainingData
from aro_detector.families.architecture import Architecture
from aro_detector.families.yolo import MODEL_NAMES, PARTS
from aro_detector.inference.evaluation import evaluate
from aro_detector.training.startup import start_runtime
from aro_detector.training.trainer import DivergedError
from aro_detector.training.weights import Weights, pack, unpack
from support import SMALL_MODEL
from trainings import outcome, trainer

PAPERS_MODELS = "wbi-yolosf-n", "msff-lite-s"


def briefly(data, **values):
    """Eight steps of SGD, since Muon's update is half the time of so small a step."""
    return outcome(trainer(data, epochs=2, **{"optimizer": "sgd"} | values))


@pytest.fixture(scope="module")
def usual(data):
    return briefly(data)


@pytest.mark.parametrize(
    "hyperparameter",
    # These images are too small for a rectangle. test_rectangles.py has wider ones.
    [each for each in hyperparameters_of(Architecture("wbi-yolosf-n")).values() if each.name != "shape"],
    ids=lambda each: each.name,
)
def test_each_hyperparameter_has_an_effect(data, usual, hyperparameter):
    others = hyperparameter.choices or hyperparameter.range[::-1]
    value = next(other for other in others if other != hyperparameter.default)
    assert briefly(data, **{hyperparameter.name: value}) != usual


def test_the_seed_alone_decides_the_result(data, usual):
    assert briefly(data, seed=1) != usual
    assert briefly(data) == usual


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_going_on_from_a_checkpoint_changes_nothing(dataset, optimizer):
    runtime = start_runtime()
    data = TrainingData(dataset, 64, runtime.device)
    whole, first, second = (trainer(data, runtime, epochs=2, batch=8, optimizer=optimizer) for _ in range(3))
    next(first.epochs())
    second.restore(first.checkpoint(), "checkpoint")
    assert outcome(second) == outcome(whole)


@pytest.mark.parametrize(("model", "family"), [("wbi-yolosf-n", "wbi-yolosf"), ("msff-lite-s", "msff-lite")])
def test_each_part_has_an_effect(data, model, family):
    # Focal loss takes the place of Varifocal where a model has both.
    choices = [
        (),
        *(("focal", part) if (family, part) == ("msff-lite", "varifocal") else (part,) for part in PARTS[family]),
    ]
    losses = set()
    for without in choices:
        training = trainer(data, model=model, without=without, batch=16, optimizer="sgd")
        with training.engine() as (engine, _):
            losses.add(engine.train(training.settings, 0, threading.Event()).item())
    assert len(losses) == len(choices)


@pytest.fixture(scope="module")
def eight_images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eight")
    generate(folder, train=8, val=1, size=64)
    (folder / "data.yaml").write_text("train: train/images\nval: train/images\nnames: [fish, jellyfish, starfish]")
    return open_dataset(str(folder))


@pytest.mark.parametrize(
    "model", [pytest.param(name, marks=[pytest.mark.slow] * (name not in PAPERS_MODELS)) for name in MODEL_NAMES]
)
def test_every_model_overfits_eight_images(eight_images, model):
    runtime = start_runtime()
    still = dict.fromkeys(["mosaic", "scale", "translate", "fliplr", "hue", "saturation", "brightness"], 0.0)
    still |= {"dropblock": 0.0} if model.startswith("wbi") else {}
    training = trainer(
        TrainingData(eight_images, 64, runtime.device), runtime, model, 150, batch=8, lr=0.01, **still
    )
    assert any(point["map50"] > 0.9 for point in training.epochs())


def test_weights_score_as_in_training_with_their_own_enhancement(dataset, learned):
    weights, last = learned
    scored = evaluate(weights, dataset)
    assert (scored.map50, scored.map50_95) == pytest.approx((last["map50"], last["map50_95"]), abs=1e-12)
    own = evaluate(weights, dataset, "train").map50
    assert own > 0.5
    assert evaluate(dataclasses.replace(weights, enhance="none"), dataset, "train").map50 < own
    renamed = dataclasses.replace(weights, classes=[*weights.classes[1:], weights.classes[0]])
    assert evaluate(renamed, dataset, "train").map50 < 0.7 * own


def test_divergence_is_an_error(data):
    with pytest.raises(DivergedError, match="epoch 1"):
        outcome(trainer(data, lr=1e12, weight_decay=1e12))


def test_starting_from_weights(data):
    source = trainer(data)
    outcome(source)
    weights = source.weights()
    same = trainer(data, seed=5, start=weights).weights().tensors
    torch.testing.assert_close(same, weights.tensors, atol=0, rtol=0)
    other = trainer(data, start=dataclasses.replace(weights, classes=["x", "y", "z"])).weights().tensors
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


@pytest.mark.parametrize(
    "change", [{"enhance": "../x"}, {"imgsz": 10**6}, {"backbone": "hf-hub:a/b"}, {"classes": ["a"]}]
)
def test_weights_that_misdescribe_themselves_are_refused(data, change):
    content = unpack("weights", trainer(data).weights().to_bytes(), "x.pt")
    with pytest.raises(AroError, match=r"not a weights file|must be timm/NAME|do not fit"):
        Weights.from_bytes(pack("weights", content | change), "x.pt").model()


def test_training_needs_neither_ray_nor_boto3(scenes, tmp_path):
    program = "import sys; sys.modules.update(ray=None, boto3=None); from aro_cluster.cli import main; main()"
    arguments = ["train", "--data", scenes, "--out", tmp_path, "--imgsz", "64", "--epochs", "1", *SMALL_MODEL]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    assert (tmp_path / "best.pt").exists()
