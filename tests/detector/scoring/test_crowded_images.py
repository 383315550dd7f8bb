"""A perfect detector scores 1 however many objects an image has."""

from unittest import mock

import numpy as np
import pytest
import torch

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.schema import Annotation
from aro_detector.data.loading import TrainingData
from aro_detector.engine.detection import detect
from aro_detector.engine.step import Engine
from aro_detector.families.yolo.decoding import AnchorDecoder
from aro_detector.families.yolo.models.head import site_table
from aro_detector.inference import evaluation
from aro_detector.scoring.limits import ORDINARY, limits_for
from aro_detector.scoring.metrics import Scorer
from aro_detector.training.weights import Weights
from support import write_files
from trainings import CPU, trainer

SIDE = 448


class Perfect(torch.nn.Module):
    """Finds a fish in each of the first `count` finest cells, three times over. Its false alarms score lower."""

    def __init__(self, count):
        super().__init__()
        self.count, self.anchors = count, torch.full((3, 3, 2), 6.0)

    def decoder(self, height, width):
        return AnchorDecoder(self.anchors, height, width)

    def forward(self, images):
        outputs = torch.zeros(len(images), len(site_table(self.anchors, *images.shape[2:])), 6)
        outputs[:, : 3 * self.count, 4:] = 5
        return outputs


def school(folder, count):
    cells = SIDE // 8
    rows = [
        f"0 {(i % cells + 0.5) / cells} {(i // cells + 0.5) / cells} {6 / SIDE} {6 / SIDE}" for i in range(count)
    ]
    files = {"data.yaml": "names: [fish]"}
    for split in ("train", "val", "test"):
        files |= {f"images/{split}/a.png": (SIDE, SIDE), f"labels/{split}/a.txt": "\n".join(rows)}
    return open_dataset(write_files(folder, files))


def row_of(labels):
    left = 20 * np.arange(len(labels), dtype=np.float32)[:, None] * [1, 0]
    return Annotation(
        10**5, 20, np.hstack([left, left + 10]), np.array(labels, np.int32), np.zeros(len(left), bool)
    )


@pytest.mark.parametrize("count", [600, 3000])
def test_in_training_in_eval_and_on_the_test_split(tmp_path, monkeypatch, count):
    dataset, model = school(tmp_path, count), Perfect(count)
    monkeypatch.setattr(Engine, "_averaged_model", lambda self: model)
    monkeypatch.setattr(Weights, "for_inference", lambda self, device: model)
    monkeypatch.setattr(evaluation, "_frames_a_second", mock.Mock(return_value=1.0))
    training = trainer(TrainingData(dataset, SIDE, torch.device("cpu")), CPU, epochs=1, batch=2)
    assert next(training.epochs())["map50_95"] == pytest.approx(1)
    assert evaluation.score_split(training.weights(), dataset, "test")["map50_95"] == pytest.approx(1)
    scored = evaluation.evaluate(training.weights(), dataset)
    assert (scored.map50_95, scored.precision, scored.recall) == pytest.approx((1, 1, 1))
    assert scored.confusion["counts"] == [[count, 0], [0, 0]]


@pytest.mark.parametrize("count", [60, 66, 67, 95, 100, 101, 150, 290, 301])
def test_false_alarms_that_score_highest_cost_no_recall(count):
    boxes = [[20 * place, 0, 10, 10, 0.5 if place < count else 0.9] for place in range(count + count // 3)]
    detections = np.array([[0, *box, 0] for box in boxes])
    scorer = Scorer([row_of([0] * count)], 1)
    assert scorer.score(detections)["map50"] == pytest.approx(count / len(boxes))
    assert scorer.limits.detections >= len(boxes)


def test_limits_follow_the_fullest_image_and_the_fullest_class():
    assert limits_for([row_of([]), row_of([0] * 66), row_of([0, 1] * 50)]) == ORDINARY
    assert limits_for([row_of([*range(400)]), row_of([3] * 200)]) == (8000, 800, 300)


def test_prediction_keeps_more_boxes_of_a_larger_image():
    found = detect(Perfect(7000), torch.zeros(1, 704, 704, 3, dtype=torch.uint8), {"nms_iou": 0.5}, confidence=0.9)
    assert found[..., 4].count_nonzero() == 7000
