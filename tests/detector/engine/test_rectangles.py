"""Training and scoring on rectangles. The scenes are 4:3, so at 128 px they are 96 high."""

import dataclasses

import numpy as np
import pytest
import torch

from aro_detector.data.loading import TrainingData
from aro_detector.engine.runtime import Runtime
from aro_detector.families.yolo.models.detector import YoloDetector
from aro_detector.inference.evaluation import detect_split, score_split
from aro_detector.inference.prediction import Predictor
from aro_detector.training.weights import Weights, pack, unpack
from imitated_graphs import imitate
from trainings import CPU, outcome, trainer


@pytest.fixture(scope="module")
def wide(dataset):
    return TrainingData(dataset, 128, CPU.device)


def test_weights_are_scored_on_the_shape_that_they_were_validated_on(wide, dataset, monkeypatch):
    shapes, plain = set(), YoloDetector.mixed
    monkeypatch.setattr(
        YoloDetector, "mixed", lambda model, maps: shapes.add(maps[0].shape[2:]) or plain(model, maps)
    )
    training = trainer(wide, model="yolov5-n", batch=8, shape="rectangle")
    last = outcome(training)[0][-1]
    weights = Weights.from_bytes(training.weights().to_bytes(), "weights")
    np.testing.assert_array_equal(detect_split(Predictor(weights), wide.val.decoded), training.detections)
    assert score_split(weights, dataset, "val").items() <= last.items()
    assert shapes == {(96 // 8, 128 // 8)}

    older = unpack("weights", weights.to_bytes(), "weights")
    del older["shape"]
    assert Weights.from_bytes(pack("weights", older), "older").shape == "square"


def test_a_captured_rectangle_equals_an_eager_one_and_differs_from_a_square(wide, monkeypatch):
    imitate(monkeypatch)
    graphs = dataclasses.replace(CPU, graphs=True)
    square, replayed, eager = (
        outcome(trainer(wide, runtime, "yolov5-n", batch=8, shape=shape, copy_paste=0.5))
        for runtime, shape in [(CPU, "square"), (graphs, "rectangle"), (CPU, "rectangle")]
    )
    assert square != eager == replayed


def test_the_step_and_the_validation_run_without_values(dataset):
    meta = torch.device("meta")
    training = trainer(TrainingData(dataset, 128, meta), Runtime(meta, 1, "fp32"), "yolov5-n", shape="rectangle")
    with training.engine() as (engine, _):
        engine.step()
        assert engine._detector._detect().shape == (8, 300, 6)
