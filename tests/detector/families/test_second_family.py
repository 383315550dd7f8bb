"""A family without anchors or NMS, whose step cannot be captured, works with no change to the engine."""

import copy
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import nn

from aro_datasets.images import decode
from aro_detector.config.hyperparameters import hyperparameters_of
from aro_detector.config.modes import Mode
from aro_detector.config.settings import TrainOptions
from aro_detector.engine.runtime import wished_mode
from aro_detector.families import FAMILIES
from aro_detector.families.architecture import Architecture
from aro_detector.families.detector import Decoder, Detector, ParameterGroups
from aro_detector.families.family import Family
from aro_detector.families.hyperparameter import NOT_NEGATIVE, Hyperparameter
from aro_detector.inference.prediction import Predictor
from aro_detector.training.self_check.agreement import disagreement
from aro_detector.training.self_check.messages import Probe
from aro_detector.training.self_check.probes import Prober
from aro_detector.training.weights import Weights
from support import invoke
from trainings import outcome, trainer

WIDTH, STRIDE = 32, 8


class QueryDecoder(Decoder):
    def __init__(self, height, width):
        super().__init__()
        self.size = nn.Buffer(torch.tensor([width, height, width, height]))

    def scores(self, outputs):
        return outputs[..., 4:].sigmoid()

    def boxes(self, outputs, places=None):
        boxes = (outputs[..., :4] * self.size).permute(2, 0, 1)
        return boxes if places is None else boxes.gather(2, places.expand(4, -1, -1))


class QueryDetector(Detector):
    """Each cell is a query. As in DETR, it has a frozen layer and is matched one to one on the host."""

    def __init__(self, class_count):
        super().__init__()
        self.stem = nn.Conv2d(3, WIDTH, 4, 4).requires_grad_(False)
        self.body = nn.Sequential(nn.GroupNorm(1, WIDTH), nn.Conv2d(WIDTH, WIDTH, 4, 2, 1), nn.SiLU())
        self.hidden, self.output = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4 + class_count)

    def forward(self, images):
        raw = self.output(F.silu(self.hidden(self.body(self.stem(images - 0.5)).permute(0, 2, 3, 1)))).float()
        rows, columns = (torch.arange(0.5, count) / count for count in raw.shape[1:3])
        centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1) + raw[..., :2] / STRIDE
        return torch.cat([centres, (raw[..., 2:4] - 2).sigmoid(), raw[..., 4:] - 3], -1).flatten(1, 2)

    def decoder(self, height, width):
        return QueryDecoder(height, width)

    def training_loss(self, labels, size, autocast):
        scale = self.decoder(*size).size

        def loss(batch, hyper, progress):
            with autocast():
                outputs = self(batch.images)
            total, classes = 0, torch.zeros_like(outputs[..., 4:])
            for image, output in enumerate(outputs):
                own = batch.valid & (batch.image_index == image)
                distances = torch.cdist(output[:, :4], batch.boxes.T[own] / scale, 1)
                queries, boxes = linear_sum_assignment(distances.detach())
                classes[image, queries, batch.labels[own][boxes]] = 1
                total += hyper["match_gain"] * distances[queries, boxes].sum()
            total += F.binary_cross_entropy_with_logits(outputs[..., 4:], classes, reduction="sum")
            return total / len(outputs)

        return loss

    def parameter_groups(self):
        return ParameterGroups([self.hidden.weight, self.body[1].weight], [self.output.weight])

    def fused(self):
        return copy.deepcopy(self).eval().requires_grad_(False)

    def is_dataset_specific(self, name):
        return name.startswith("output.")


class QueryFamily(Family):
    model_names = ("queries",)
    hyperparameters = (
        Hyperparameter("match_gain", 20.0, "Weight of the box loss", (1.0, 50.0), NOT_NEGATIVE),
        Hyperparameter("lr", 0.02, "Peak learning rate", (1e-3, 0.1), NOT_NEGATIVE),
    )

    def build(self, architecture, class_count):
        return QueryDetector(class_count)


@pytest.fixture(scope="module", autouse=True)
def _registered():
    FAMILIES.append(family := QueryFamily())
    yield
    FAMILIES.remove(family)


def succeed(*arguments):
    done = invoke(*arguments)
    assert done.exit_code == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def trained(_registered, scenes, tmp_path_factory):
    """What `aro train` reports of its best epoch."""
    flags = "--model", "queries", "--imgsz", 64, "--epochs", 60, "--batch", 8, "--precision", "fp32", "--json"
    return json.loads(succeed("train", "--data", scenes, "--out", tmp_path_factory.mktemp("out"), *flags))["best"]


@pytest.fixture(scope="module")
def weights(trained):
    return Weights.from_bytes(Path(trained["weights"]).read_bytes(), "best.pt")


def test_it_has_its_own_hyperparameters_and_is_never_captured():
    declared = hyperparameters_of(Architecture("queries"))
    assert {"match_gain", "mosaic"} <= set(declared)
    assert not {"nms_iou", "anchor_ratio", "box_gain"} & set(declared)
    assert declared["lr"].default == 0.02
    options = TrainOptions(model="queries", precision="fp16", compile=True)
    assert wished_mode(torch.device("cuda"), options) == Mode("fp16")


def test_it_learns_and_its_weights_score_as_in_training(trained, weights, scenes):
    assert trained["map50"] > 0.1
    scored = json.loads(succeed("eval", trained["weights"], "--data", scenes, "--json"))
    assert scored["map50_95"] == pytest.approx(trained["map50_95"])
    assert (weights.decoding, scored["gflops"] > 0) == ({}, True)


def test_it_resumes_after_a_trial_with_another_frozen_layer(data):
    whole, first, second = (trainer(data, model="queries", epochs=3) for _ in range(3))
    expected, frozen = outcome(whole), first.weights().tensors["stem.weight"]
    next(first.epochs())
    other = trainer(data, model="queries", seed=1)
    with other.engine() as (engine, _):
        assert engine.model.stem.weight.equal(other.weights().tensors["stem.weight"])
        assert not engine.model.stem.weight.equal(frozen)
    second.restore(first.checkpoint(), "checkpoint")
    assert outcome(second) == expected
    assert second.weights().tensors["stem.weight"].equal(frozen)


def test_it_predicts_a_box_for_each_query_or_for_each_of_its_classes(trained, weights, scenes, tmp_path):
    one, every = (
        Predictor(weights, confidence=1e-30, one_class=one_class).predict(np.full((64, 64, 3), 90, np.uint8))
        for one_class in (True, False)
    )
    assert len(every) == 3 * len(one) == 3 * (64 // STRIDE) ** 2
    assert one[:, 4].tolist() == [every[(every[:, :4] == row[:4]).all(1), 4].max() for row in one]
    command = "predict", trained["weights"], scenes / "val/images", "--conf", 0.05, "--out"
    assert "boxes in 8 images" in succeed(*command, tmp_path / "boxes")
    assert "has no heat maps" in invoke(*command, tmp_path / "heat", "--heatmaps").stderr


def test_its_onnx_model_finds_what_prediction_does(trained, weights, dataset, tmp_path):
    assert succeed("convert", trained["weights"], "-o", tmp_path / "a.onnx").endswith("boxes and scores\n")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx", providers=["CPUExecutionProvider"])
    assert "nms_iou" not in session.get_modelmeta().custom_metadata_map
    sample = next(iter(dataset.samples("val")))
    image = np.ascontiguousarray(decode(sample.image, sample.name)[:64, :64])
    _, scores = session.run(None, {"images": image.transpose(2, 0, 1)[None] / np.float32(255)})
    predicted = Predictor(weights, confidence=1e-30).predict(image)
    np.testing.assert_allclose(np.sort(scores[0].max(1))[::-1][:10], predicted[:10, 4], atol=1e-4)


def test_the_self_check_can_judge_it(dataset):
    prober = Prober(dataset)
    reference, beside_another = (
        prober.run(Probe("cpu", Architecture("queries"), Mode("fp32"), packed)) for packed in (False, True)
    )
    assert disagreement(beside_another, reference, exactly=True) is None
