"""Starting from a timm backbone, or from our own weights."""

import os

import pytest
import timm
import torch

from aro_detector.training.weights import Weights
from support import aro, invoke, read_table, write_files

BACKBONE = "timm/resnet18.a1_in1k"
SHORT = "--imgsz", 64, "--epochs", 1


@pytest.fixture(scope="module")
def reference():
    try:
        return timm.create_model(BACKBONE.removeprefix("timm/"), pretrained=True).eval()
    except OSError:
        pytest.skip(f"{BACKBONE} is not in the Hugging Face cache, and the hub cannot be reached")


def load(path):
    return Weights.from_bytes(path.read_bytes(), path.name)


@pytest.mark.parametrize(("model", "share"), [("wbi-yolosf-n", 0), ("msff-lite-s", 0.5)])
def test_it_trains_under_either_neck_at_its_own_rate(reference, scenes, tmp_path, model, share):
    (tmp_path / "hyp.yaml").write_text(f"hyperparameters: {{backbone_lr: {share}}}")
    options = "--model", model, "--backbone", BACKBONE, "--hyp", tmp_path / "hyp.yaml", *SHORT
    assert invoke("train", "--data", scenes, "--out", tmp_path / "out", *options).exit_code == 0
    trained = load(tmp_path / "out/last.pt").tensors["backbone.body.layer2.0.conv1.weight"]
    moved = (trained - reference.layer2[0].conv1.weight).abs().max()
    assert 0 < moved < 0.01 if share else moved == 0


def test_after_a_search_begins_nothing_needs_the_hub(reference, scenes, tmp_path):
    run, hyp = tmp_path / "run", tmp_path / "best.yaml"
    aro("search", "--data", scenes, "--out", run, "--backbone", BACKBONE, "--budget", 1, *SHORT)
    aro("search", "--data", scenes, "--out", run, "--backbone", BACKBONE, "--budget", 1, *SHORT)
    no_hub = {"env": os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}}
    aro("resume", run, "--budget", 2, **no_hub)
    assert [row["status"] for row in read_table(run)] == ["complete"] * 2
    aro("export", run, "-o", hyp)
    aro("train", "--data", scenes, "--hyp", hyp, "--out", tmp_path / "final", **no_hub)
    assert read_table(tmp_path / "final", "epochs.parquet")[-1]["fitness"] == max(
        row["fitness"] for row in read_table(run)
    )
    assert "mAP50" in aro("eval", tmp_path / "final/best.pt", "--data", scenes, **no_hub).stdout


def test_fine_tuning_takes_the_model_from_the_weights_and_new_classes_from_the_data(scenes, tmp_path):
    first = "--model", "msff-lite-s", "--without", "GFPN", "--without", "bfn"
    assert invoke("train", "--data", scenes, "--out", tmp_path / "first", *first, *SHORT).exit_code == 0
    files = {"data.yaml": "train: images\nval: images\nnames: [crab]", "images/a.jpg": (64, 64)}
    crabs = write_files(tmp_path / "crabs", files | {"labels/a.txt": "0 0.5 0.5 0.3 0.3"})
    options = "--weights", tmp_path / "first/last.pt", *SHORT
    assert invoke("train", "--data", crabs, "--out", tmp_path / "second", *options).exit_code == 0
    before, after = (load(tmp_path / name / "last.pt") for name in ("first", "second"))
    assert (after.architecture.flags, after.classes) == (
        "--model msff-lite-s --without bfn --without gfpn",
        ["crab"],
    )
    name = "backbone.stem.0.conv.weight"
    torch.testing.assert_close(after.tensors[name], before.tensors[name], atol=0.01, rtol=0)
