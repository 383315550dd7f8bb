"""What users have stored must open in every later release. Never regenerate these fixtures or values."""

import io
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from aro_cluster.run.checkpoints import load_checkpoint
from aro_cluster.run.export import exported_settings
from aro_cluster.run.state import Run
from aro_datasets.shards import open_dataset
from aro_detector.architecture import Architecture
from aro_detector.models import build_model
from aro_detector.models.head import decode_boxes, site_table
from aro_detector.optimizer import FlatOptimizer
from aro_detector.runtime import Runtime
from aro_detector.weights import Weights
from support import new_run

V1 = Path(__file__).parent / "fixtures/v1"


def test_version_1_shards():
    shards = open_dataset(str(V1 / "run/data"))
    (sample,) = shards.samples("val")
    assert sample.image == (V1 / "dataset/val/images/b.png").read_bytes()
    assert (sample.annotation.boxes.tolist(), sample.annotation.labels.tolist()) == ([[0, 0, 2, 4]], [1])
    assert shards.summary.fingerprint == open_dataset(str(V1 / "dataset")).summary.fingerprint


def test_version_1_run(tmp_path):
    run = Run.open(str(shutil.copytree(V1 / "run", tmp_path / "run")))
    assert [trial.status for trial in run.ended.values()] == ["complete", "diverged", "complete"]
    assert (list(run.search.running), run.search.spent, run.search.ask().trial) == ([3], 7, 4)
    assert load_checkpoint(run.store, 3).curve[0]["fitness"] == 0.125
    exported = exported_settings(run)
    assert (exported["source"]["trial"], exported["source"]["defaults_fitness"]) == (2, 0.25)
    command = {"budget": 5, "population": 2, "imgsz": 64, "batch": 2}
    assert new_run(open_dataset(str(V1 / "dataset")), tmp_path / "run", **command).ended == run.ended


def tensors_by_name(model):
    """Values that depend on each tensor's name and shape alone, in place of megabytes of fixture."""
    tensors = model.state_dict()
    for name, tensor in tensors.items():
        wave = np.sin(np.arange(tensor.numel()) ** 2 * 0.37 + zlib.crc32(name.encode())).reshape(tensor.shape)
        tensor.copy_(
            torch.as_tensor(wave * 1.5 / tensor[0].numel() ** 0.5 if tensor.ndim == 4 else 0.6 + wave / 2)
        )
    return tensors


@pytest.mark.parametrize(
    ("name", "outputs", "layout"),
    [
        ("wbi-yolosf-n", [30.381, 35.5, 1.349, 0.92, 0.45, 0.634, 0.543], -554.62),
        ("yolov5-n", [33.434, 35.066, 1.152, 1.023, 0.428, 0.647, 0.173], -1060.54),
    ],
)
def test_version_1_weights_and_checkpoints_keep_their_meaning(name, outputs, layout):
    model, cpu, file = build_model(Architecture(name), 2), torch.device("cpu"), io.BytesIO()
    content = {
        "model": name,
        "classes": ["a", "b"],
        "imgsz": 64,
        "nms_iou": 0.5,
        "tensors": tensors_by_name(model),
    }
    torch.save({"aro_weights": 1, **content}, file)
    loaded = Weights.from_bytes(file.getvalue(), "v1.pt").for_inference(cpu)
    raw = loaded(torch.linspace(0, 1, 3 * 64 * 64).view(1, 3, 64, 64))[0].T
    decoded = torch.cat([decode_boxes(raw[:4], site_table(loaded.anchors, 64, 64).T), raw[4:]])
    flat = FlatOptimizer(model, "muon", Runtime(cpu, 1, "fp32")).state["weights"].double()
    assert decoded.mean(1).tolist() == pytest.approx(outputs, abs=2e-3)
    assert (flat @ torch.linspace(-1, 1, len(flat)).double().mul(999).sin()).item() == pytest.approx(
        layout, abs=0.05
    )
