"""Against Ultralytics itself, run as its users run it."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import msgspec
import pytest

from aro_cluster.objectives.kinds import objective_of
from aro_cluster.objectives.ultralytics_space import training_arguments, ultralytics_space
from aro_cluster.run.assignments import defaults_assignment
from aro_cluster.run.spec import load_spec
from aro_cluster.run.state import Run
from aro_cluster.run.trial import run_trial
from aro_datasets.errors import AroError
from aro_datasets.shards import open_dataset
from aro_datasets.text import read_yaml
from support import invoke, new_run, play

SMALL = {"trainer": "ultralytics", "imgsz": 64, "epochs": 3, "batch": 8}


def yolo_train(folder, *arguments):
    """Its loss and mAP50-95 after each epoch. On one thread, like the trials, so that the sums round alike."""
    (settings := folder / "settings/Ultralytics").mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), settings / "Arial.ttf")
    program = "from ultralytics import cfg, settings; from ultralytics.utils import torch_utils as t; "
    program += "settings.update(sync=False); t.NUM_THREADS = 1; cfg.entrypoint()"
    environment = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(settings.parent)}
    shutil.rmtree(folder / "theirs", ignore_errors=True)
    command = [sys.executable, "-c", program, "train", *arguments, f"save_dir={folder}/theirs", "plots=False"]
    subprocess.run(command, env=os.environ | environment | {"OMP_NUM_THREADS": "1"}, cwd=folder, check=True)
    with (folder / "theirs/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [
        (
            sum(float(value) for name, value in row.items() if name.startswith("train/")),
            float(row["metrics/mAP50-95(B)"]),
        )
        for row in rows
    ]


def assert_same(trial, theirs):
    ours = [(point["loss"], point["ultralytics_map50_95"]) for point in trial.curve]
    assert ours == [pytest.approx(point, abs=1e-4) for point in theirs]


def test_trial_0_is_their_default_training_and_the_export_repeats_a_trial(dataset, tmp_path):
    run = new_run(dataset, tmp_path / "run", budget=2, **SMALL)
    play(run, objective_of(run))
    invoke("data", "yolo", dataset.location, tmp_path / "data")
    data, seed = f"data={tmp_path}/data/data.yaml", run.started[0].seed % 2**31
    default = yolo_train(tmp_path, data, "model=yolo11n.yaml", "imgsz=64", "epochs=3", "batch=8", f"seed={seed}")
    assert_same(run.ended[0], default)

    assert invoke("export", tmp_path / "run", "--trial", 1, "-o", tmp_path / "best.yaml").exit_code == 0
    exported = read_yaml(tmp_path / "best.yaml")
    assert (exported["optimizer"], exported["warmup_bias_lr"], type(exported["close_mosaic"])) == ("AdamW", 0, int)
    repeated = yolo_train(tmp_path, data, "cfg=best.yaml")
    assert_same(run.ended[1], repeated)
    assert repeated != default
    assert "mean something else" in invoke("export", tmp_path / "run", "--format", "aro").stderr


def test_a_trial_from_a_weights_file_resumes(dataset, tmp_path):
    first = new_run(dataset, tmp_path / "first", budget=1, **SMALL | {"epochs": 1})
    play(first, objective_of(first))
    start = shutil.move(tmp_path / "first/checkpoints/000000.pt", tmp_path / "Start.pt")
    run = new_run(dataset, tmp_path / "run", budget=1, model=str(start), **SMALL)
    weights = start.read_bytes()
    start.unlink()
    play(run, objective_of(run), events=1)
    *progress, ended = run_trial(objective_of(run), defaults_assignment(run, 1, 1), run.store)
    assert ([each.epochs for each in progress], ended.status, ended.resumed) == ([2, 3], "complete", True)
    run.record(ended)
    invoke("export", tmp_path / "run", "-o", tmp_path / "best.yaml")
    assert Path(read_yaml(tmp_path / "best.yaml")["model"]).read_bytes() == weights
    assert len(Run.open(str(tmp_path / "run")).ended[0].by_class) == 3


@pytest.mark.parametrize(
    ("epochs", "expected"), [(10_000, ("AdamW", 0.001429, 0.9)), (10_001, ("MuSGD", 0.01, 0.937))]
)
def test_short_trials_use_the_optimizer_and_schedule_of_the_final_training(dataset, epochs, expected):
    spec = load_spec(None, {"trainer": "ultralytics", "epochs": 1000, "final_epochs": epochs})
    defaults = ultralytics_space(spec, dataset.summary)[1]
    assert (defaults["optimizer"], defaults["lr0"], defaults["momentum"]) == expected
    final, short = (training_arguments(defaults, length, 640, 0) for length in (epochs, 1000))
    assert (final["warmup_epochs"], final["close_mosaic"], short["close_mosaic"]) == (3, 10, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "yolov5-n"}, ".yaml or .pt"),
        ({"model": "yolo99.yaml"}, "cannot load"),
        ({"weights": "x.pt"}, "as --model"),
        ({"space": {"close_mosaic": 3}}, "close_mosaic_share"),
        ({"space": {"copy_paste": {}}}, "Unknown hyperparameter"),
    ],
)
def test_mistakes_are_refused_before_a_run_exists(dataset, tmp_path, settings, message):
    with pytest.raises(AroError, match=message):
        new_run(dataset, tmp_path, **SMALL | settings)
    assert not list(tmp_path.iterdir())


def test_our_scores_of_its_detections_agree_with_its_own(scenes, tmp_path):
    source = shutil.copytree(scenes, tmp_path / "data")
    for split in ("val", "test"):
        shutil.rmtree(source / split, ignore_errors=True)
        shutil.copytree(source / "train", source / split)
    space = {"nbs": 4, "mosaic": 0.0, "scale": 0.0, "translate": 0.0, "hsv_s": 0.0, "hsv_v": 0.0, "fliplr": 0.0}
    settings = SMALL | {"imgsz": 128, "epochs": 40, "batch": 4, "space": space}
    run = new_run(open_dataset(str(source)), tmp_path / "run", **settings)
    assignment = msgspec.structs.replace(defaults_assignment(run, 1, 1), scores_test=True)
    *_, ended = run_trial(objective_of(run), assignment, run.store)
    last = ended.curve[-1]
    assert last["ultralytics_map50"] > 0.2
    assert [last["map50"], ended.test["map50"]] == pytest.approx([last["ultralytics_map50"]] * 2, abs=0.04)


@pytest.mark.slow
def test_every_searched_hyperparameter_changes_the_training(scenes, tmp_path):
    source = shutil.copytree(scenes, tmp_path / "data")
    space = {"close_mosaic_share": {"default": 0.0}, "nbs": 8}
    run = new_run(open_dataset(str(source)), tmp_path / "run", **SMALL | {"epochs": 2, "space": space})

    def loss(values):
        assignment = msgspec.structs.replace(defaults_assignment(run, 1, 1), values=run.defaults | values)
        return list(objective_of(run).start(assignment, None).epochs())[-1]["loss"]

    usual = loss({})
    farthest = {
        each.name: each.decode(each.encode(run.defaults[each.name]) < 0.5) for each in run.search.space.parameters
    }
    assert [name for name, value in farthest.items() if loss({name: value}) == usual] == []
