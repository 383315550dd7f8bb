"""The commands, with a transformers detector and a pretrained backbone from folders."""

import json
import shutil

import pytest
import torch
from transformers import AutoModel

from aro_detector.inference.flops import FlopCounter
from aro_detector.training.weights import Weights
from hub_models import saved, saved_detector
from support import invoke

SHORT = "--imgsz", 64, "--batch", 8
VIT = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 56, "patch_size": 14}


def succeed(*arguments):
    done = invoke(*arguments)
    assert done.exit_code == 0, (done.stderr, done.exception)
    return done.stdout


@pytest.fixture(params=["detector", pytest.param("backbone", marks=pytest.mark.slow)])
def network(request, tmp_path):
    """The flags for a pretrained network of either family."""
    folder = tmp_path / "Network"
    if request.param == "detector":
        saved_detector(folder, "rf_detr")
        return "--model", folder
    saved(folder, AutoModel, "dinov2", **VIT)
    return "--model", "yolov5-n", "--backbone", folder


def test_trained_weights_need_their_folder_no_more(network, scenes, tmp_path):
    train = "train", "--data", scenes, *SHORT, "--epochs", 2, "--precision", "fp32", "--json", "--out"
    best = json.loads(succeed(*train, tmp_path / "out", *network))["best"]
    shutil.rmtree(network[-1])
    file = tmp_path / "out/best.pt"
    assert Weights.from_bytes(file.read_bytes(), "best").architecture.origin.revision.startswith("sha256:")
    scored = json.loads(succeed("eval", file, "--data", scenes, "--json"))
    assert (scored["map50_95"], scored["gflops"] > 0) == (pytest.approx(best["map50_95"]), True)
    assert "8 images" in succeed("predict", file, scenes / "val/images", "--out", tmp_path / "boxes")
    assert "boxes and scores" in succeed("convert", file, "-o", tmp_path / "model.onnx")
    assert json.loads(succeed(*train, tmp_path / "more", "--weights", file))["best"]["epoch"]


def test_the_doctor_checks_it(network, tmp_path, monkeypatch):
    monkeypatch.setenv("ARO_CACHE_DIR", str(tmp_path / "cache"))
    check = json.loads(succeed("doctor", *network, *SHORT, "--precision", "fp32", "--json"))["check"]
    assert (str(network[-1]) in check["model"], check["images_per_second"] > 0) == (True, True)


def test_flops_count_fused_attention():
    queries, keys = torch.zeros(1, 2, 5, 8), torch.zeros(1, 2, 7, 8)
    with FlopCounter() as counter:
        torch.nn.functional.scaled_dot_product_attention(queries, keys, keys)
    assert counter.flops == 2 * 2 * (2 * 5 * 7 * 8)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--model", "hf/a/b", "--backbone", "timm/resnet18"), "Leave out --backbone"),
        (("--model", "timm/resnet18"), "Give it as --backbone"),
        (("--model", "hf/detr"), "hf/OWNER/NAME"),
        (("--model", "hf/a/b", "--without", "aux"), "has no parts"),
        (("--model", "facebook/detr-resnet-50"), "write hf/facebook/detr-resnet-50"),
        (("--model", "runs/best.pt"), "goes in --weights"),
        (("--model", "vit"), "'dinov2' cannot be a detector"),
    ],
)
def test_what_is_no_detector_gets_one_clear_error(flags, words, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "vit", AutoModel, "dinov2", **VIT)
    done = invoke("train", "--data", scenes, "--out", "out", *SHORT, *flags)
    assert (done.exit_code, done.stderr.count("Error:")) == (1, 1)
    assert words in done.stderr
