"""The Ultralytics trainer's scores on crowded images."""

import io
import itertools
from unittest import mock

import pytest
import torch

from aro_cluster.driver.assignments import defaults_assignment
from aro_cluster.trainers.kinds import trainer_of
from aro_cluster.trainers.ultralytics_process import use_limits
from aro_datasets.dataset.shards import open_dataset
from aro_detector.scoring.limits import Limits
from support import new_run, write_files


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """These tests import Ultralytics in their own process."""
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))


def test_their_nms_keeps_every_object_of_every_image_however_slow(monkeypatch):
    from ultralytics.utils import nms

    monkeypatch.setattr(nms, "non_max_suppression", nms.non_max_suppression)
    monkeypatch.setattr(nms, "time", mock.Mock(time=itertools.count(0, 100).__next__))
    # 31,000 boxes of one object, then 400 other objects.
    outputs = torch.full((2, 5, 31_400), 8.0)
    outputs[:, 0, -400:], outputs[:, 4, :-400], outputs[:, 4, -400:] = 20 + 10 * torch.arange(400), 0.9, 0.8
    arguments = use_limits(Limits(40_000, 800, 600))
    assert [len(each) for each in nms.non_max_suppression(outputs, **arguments)] == [401, 401]


def test_validation_and_test_get_their_own_limits(tmp_path):
    files = {"data.yaml": "names: [a, b, c, d]"}
    for split, count in (("train", 4), ("val", 160), ("test", 170)):
        rows = [f"{i % 4} {(i % 16 + 0.5) / 16} {(i // 16 + 0.5) / 16} 0.05 0.05" for i in range(count)]
        files |= {f"images/{split}/a.png": (96, 96), f"labels/{split}/a.txt": "\n".join(rows)}
    dataset = open_dataset(write_files(tmp_path / "data", files))
    write_files(
        tmp_path,
        {"tiny.yaml": "{nc: 4, backbone: [[-1, 1, Conv, [16, 8, 8, 0]]], head: [[[0], 1, Detect, [nc]]]}"},
    )
    run = new_run(
        dataset,
        tmp_path / "run",
        trainer="ultralytics",
        model=str(tmp_path / "tiny.yaml"),
        imgsz=96,
        epochs=1,
        batch=2,
    )
    training = trainer_of(run).start(defaults_assignment(run, 1, 1), None)
    list(training.epochs())
    assert torch.load(io.BytesIO(training.weights()), weights_only=False)["train_args"]["max_det"] == 320
    with mock.patch.object(training._process, "call", wraps=training._process.call) as call:
        assert "map50" in training.test_scores()
    call.assert_called_once_with("test", Limits(3400, 340, 100))
