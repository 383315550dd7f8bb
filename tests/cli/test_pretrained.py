"""Starting from a pretrained network, or from our own weights."""

import json
import shutil
from contextlib import closing

import pytest
import torch
from huggingface_hub import constants

from aro_cluster.run.replay import Run
from aro_cluster.trainers.kinds import trainer_of
from aro_datasets.errors import AroError
from aro_datasets.text import read_yaml
from aro_detector.config.recipes import DEFAULT_BACKBONE
from aro_detector.training.folder import TrainingFolder
from aro_detector.training.hyp_file import load_train_settings
from aro_detector.training.weights import Weights
from hub_models import put_in_cache, tiny_backbone
from support import SCRATCH, aro, invoke, new_run, play, read_table, write_files

NAME = "hf/someone/tiny"
SHORT = "--imgsz", 64, "--epochs", 1
ON_THE_HUB = {"model": "yolov5-n", "backbone": NAME, "recipe": "tuned", "imgsz": 64, "epochs": 1, "budget": 1}
STEM = "backbone.body.embedder.embedder.convolution.weight"


@pytest.fixture(autouse=True)
def hub(tmp_path_factory, monkeypatch):
    """An empty cache of the hub, which cannot be reached."""
    folder = tmp_path_factory.mktemp("hub")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder))
    monkeypatch.setenv("HF_HUB_CACHE", str(folder))
    return folder


def load(path):
    return Weights.from_bytes(path.read_bytes(), path.name)


def succeed(*arguments):
    done = invoke(*arguments)
    assert done.exit_code == 0, done.stderr
    return done


def test_the_default_is_a_frozen_backbone_from_the_hub(scenes, tmp_path):
    commit = put_in_cache(DEFAULT_BACKBONE, "dinov2")
    done = succeed("train", "--data", scenes, "--out", tmp_path, *SHORT)
    assert f"on a frozen {DEFAULT_BACKBONE} for" in done.stderr
    architecture, settings = load(tmp_path / "best.pt").architecture, read_yaml(tmp_path / "settings.yaml")
    assert (architecture.frozen, architecture.origin.revision) == (True, commit)
    assert (settings["recipe"], settings["source"]["revision"]) == ("tuned", commit)


@pytest.mark.parametrize("command", ["train", "search"])
def test_without_a_network_the_message_names_the_ways_out(scenes, tmp_path, command):
    done = invoke(command, "--data", scenes, "--out", tmp_path / "out")
    assert (done.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert all(words in done.stderr for words in ("hf download", "Copy that folder", "--backbone none"))


@pytest.mark.parametrize(
    ("model", "flags", "trained"), [("wbi-yolosf-n", [], False), ("msff-lite-s", ["--no-freeze"], True)]
)
def test_a_folder_goes_under_either_neck_and_trains_only_if_asked(scenes, tmp_path, model, flags, trained):
    before = tiny_backbone(tmp_path / "tiny").embedder.embedder.convolution.weight
    options = "--model", model, "--backbone", tmp_path / "tiny", "--recipe", "paper", *flags, *SHORT
    succeed("train", "--data", scenes, "--out", tmp_path / "out", *options)
    moved = (load(tmp_path / "out/last.pt").tensors[STEM] - before).abs().max()
    assert 0 < moved < 0.01 if trained else moved == 0


def test_a_training_goes_on_after_its_backbones_folder_has_moved_but_not_with_another(scenes, tmp_path):
    tiny_backbone(tmp_path / "first")
    command = "train", "--data", scenes, "--out", tmp_path / "out", "--model", "yolov5-n", *SHORT, "--backbone"
    succeed(*command, tmp_path / "first")
    (tmp_path / "first").rename(tmp_path / "moved")
    assert "after epoch 1" in succeed(*command, tmp_path / "moved").stderr
    tiny_backbone(tmp_path / "other", embedding_size=4)
    assert "has changed since the training began" in invoke(*command, tmp_path / "other").stderr


def test_a_files_hyperparameters_do_not_pass_to_another_family(tmp_path):
    (file := tmp_path / "best.yaml").write_text("model: yolov5-n\nhyperparameters: {lr: 0.01}")
    with pytest.raises(AroError, match="do not carry to hf/someone/tiny"):
        load_train_settings(file, {"model": NAME})


@pytest.mark.parametrize("freeze", ["--freeze", "--no-freeze"])
def test_an_interrupted_training_goes_on_without_the_hub(dataset, scenes, hub, tmp_path, freeze):
    put_in_cache(NAME)
    flags = {"model": "yolov5-n", "backbone": NAME, "recipe": "paper", "imgsz": 64, "epochs": 3}
    train = "train", "--data", scenes, freeze, *(f"--{name}={value}" for name, value in flags.items()), "--out"
    succeed(*train, tmp_path / "whole")
    settings = load_train_settings(None, flags | {"freeze": freeze == "--freeze"})
    with closing(TrainingFolder(dataset, settings, tmp_path / "cut").epochs()) as epochs:
        next(epochs)
    shutil.rmtree(hub)
    assert "after epoch 1" in succeed(*train, tmp_path / "cut").stderr
    torch.testing.assert_close(
        *(load(tmp_path / name / "last.pt").tensors for name in ("cut", "whole")), atol=0, rtol=0
    )
    assert f"backbone: was {NAME}, is now none" in invoke(*train, tmp_path / "cut", "--no-freeze", *SCRATCH).stderr


def test_after_a_search_begins_nothing_needs_the_hub(dataset, scenes, hub, tmp_path):
    commit, run, hyp = put_in_cache(NAME), tmp_path / "run", tmp_path / "best.yaml"
    new_run(dataset, run, **ON_THE_HUB)
    shutil.rmtree(hub)
    search = "search", "--data", scenes, "--out", run, *(f"--{name}={value}" for name, value in ON_THE_HUB.items())
    assert f"yolov5-n on a frozen {NAME}, revision {commit[:12]}\n" in aro(*search).stdout
    succeed("export", run, "-o", hyp)
    succeed("train", "--data", scenes, "--hyp", hyp, "--out", tmp_path / "final")
    (trial,), (again,) = read_table(run, "epochs.parquet"), read_table(tmp_path / "final", "epochs.parquet")
    assert (again["loss"], again["fitness"]) == (trial["loss"], trial["fitness"])
    scored = json.loads(succeed("eval", tmp_path / "final/best.pt", "--data", scenes, "--json").stdout)
    assert scored["map50"] == pytest.approx(trial["map50"])


def test_an_export_that_outlives_its_run_fetches_the_same_revision(dataset, scenes, tmp_path):
    commit, hyp = put_in_cache(NAME), tmp_path / "best.yaml"
    run = new_run(dataset, tmp_path / "run", **ON_THE_HUB)
    (trial,) = play(run, trainer_of(run)).ended.values()
    succeed("export", tmp_path / "run", "-o", hyp)
    shutil.rmtree(tmp_path / "run")
    later = put_in_cache(NAME, embedding_size=16)
    train = "train", "--data", scenes, "--hyp", hyp, "--out"
    assert json.loads(succeed(*train, tmp_path / "final", "--json").stdout)["last"]["loss"] == trial.final("loss")
    assert load(tmp_path / "final/last.pt").architecture.origin.revision == commit != later


def test_flags_can_replace_the_start_of_an_export(dataset, tmp_path):
    commit, hyp = put_in_cache(NAME), tmp_path / "best.yaml"
    run = new_run(dataset, tmp_path / "run", **ON_THE_HUB)
    play(run, trainer_of(run))
    succeed("export", tmp_path / "run", "-o", hyp)

    def start(**flags):
        settings = load_train_settings(hyp, flags)
        return settings.backbone, settings.freeze, bool(settings.weights), settings.source.revision

    assert start() == start(model="wbi-yolosf-s") == (NAME, True, True, commit)
    assert start(freeze=False) == (NAME, False, True, commit)
    assert start(backbone="none") == ("none", False, False, None)
    assert start(backbone="hf/someone/else") == ("hf/someone/else", True, False, None)


def test_a_search_from_ones_own_weights_is_not_repeated_without_them(dataset, scenes, tmp_path):
    put_in_cache(NAME)
    succeed(
        "train", "--data", scenes, "--out", tmp_path / "first", "--model", "yolov5-n", "--backbone", NAME, *SHORT
    )
    new_run(dataset, tmp_path / "run", **ON_THE_HUB, weights=str(tmp_path / "first/last.pt"))
    assert Run.open(str(tmp_path / "run")).revision is None
    with pytest.raises(AroError, match="weights: was weights/"):
        new_run(dataset, tmp_path / "run", **ON_THE_HUB)


def test_fine_tuning_takes_the_model_from_the_weights_and_new_classes_from_the_data(scenes, tmp_path):
    first = "--model", "msff-lite-s", "--without", "GFPN", "--without", "bfn", *SCRATCH
    assert invoke("train", "--data", scenes, "--out", tmp_path / "first", *first, *SHORT).exit_code == 0
    files = {"data.yaml": "train: images\nval: images\nnames: [crab]", "images/a.jpg": (64, 64)}
    crabs = write_files(tmp_path / "crabs", files | {"labels/a.txt": "0 0.5 0.5 0.3 0.3"})
    options = "--weights", tmp_path / "first/last.pt", "--recipe", "paper", *SHORT
    assert invoke("train", "--data", crabs, "--out", tmp_path / "second", *options).exit_code == 0
    before, after = (load(tmp_path / name / "last.pt") for name in ("first", "second"))
    assert (after.architecture.flags, after.classes) == (
        "--model msff-lite-s --without bfn --without gfpn --backbone none",
        ["crab"],
    )
    name = "backbone.stem.0.conv.weight"
    torch.testing.assert_close(after.tensors[name], before.tensors[name], atol=0.01, rtol=0)
