"""Against Ultralytics itself, run as its users run it."""

import csv
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from unittest import mock

import matplotlib
import msgspec
import pytest
import torch

from aro_cluster.driver.assignments import defaults_assignment
from aro_cluster.driver.trial import run_trial
from aro_cluster.run.checkpoints import weights_key
from aro_cluster.run.replay import Run
from aro_cluster.trainers.kinds import trainer_of
from aro_cluster.trainers.specs import load_spec
from aro_cluster.trainers.ultralytics_space import training_arguments, ultralytics_space
from aro_datasets.dataset.shards import open_dataset
from aro_datasets.errors import AroError, UnusableGpuError
from aro_datasets.text import read_yaml
from aro_detector.device.half_precision import convolutions_agree_in_fp16
from support import invoke, new_run, play

WITHOUT_MODEL = {"trainer": "ultralytics", "imgsz": 64, "epochs": 3, "batch": 8}
SMALL = WITHOUT_MODEL | {"model": "yolo11n.yaml"}
TINY_NETWORK = """
nc: 3
backbone: [[-1, 1, Conv, [16, 3, 2]], [-1, 1, Conv, [32, 3, 2]], [-1, 1, Conv, [32, 3, 2]], [-1, 1, SPPF, [32, 5]]]
head: [[[3], 1, Detect, [nc]]]
"""


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The settings of a network that trains in moments."""
    return SMALL | {"model": str(write(tmp_path_factory.mktemp("tiny") / "tiny.yaml", TINY_NETWORK))}


@pytest.fixture(scope="module")
def learned_trial(scenes, tiny, tmp_path_factory):
    """The last record and the weights of a trial that validates and tests on its training images."""
    folder = tmp_path_factory.mktemp("learned")
    source = shutil.copytree(scenes, folder / "data")
    for split in ("val", "test"):
        shutil.rmtree(source / split, ignore_errors=True)
        shutil.copytree(source / "train", source / split)
    space = dict.fromkeys(["mosaic", "scale", "translate", "hsv_s", "hsv_v", "fliplr"], 0.0) | {
        "nbs": 4,
        "lr0": 0.005,
    }
    settings = tiny | {"imgsz": 128, "epochs": 25, "batch": 4, "space": space}
    run = new_run(open_dataset(str(source)), folder / "run", **settings)
    assignment = msgspec.structs.replace(defaults_assignment(run, 1, 1), scores_test=True)
    *_, ended = run_trial(trainer_of(run), assignment, run.store)
    return ended, run.store.read(weights_key(0))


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


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def assert_same(trial, theirs):
    ours = [(point["loss"], point["ultralytics_map50_95"]) for point in trial.curve]
    assert ours == [pytest.approx(point, abs=1e-4) for point in theirs]


def test_trial_0_is_their_default_training_and_the_export_repeats_a_trial(dataset, tmp_path):
    run = new_run(dataset, tmp_path / "run", budget=2, **SMALL)
    play(run, trainer_of(run))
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


def test_a_trial_from_a_weights_file_resumes(dataset, tmp_path, learned_trial):
    (start := tmp_path / "Start.pt").write_bytes(weights := learned_trial[1])
    run = new_run(dataset, tmp_path / "run", budget=1, model=str(start), **WITHOUT_MODEL)
    start.unlink()
    play(run, trainer_of(run), events=1)
    *progress, ended = run_trial(trainer_of(run), defaults_assignment(run, 1, 1), run.store)
    assert ([each.epochs for each in progress], ended.status, ended.resumed) == ([2, 3], "complete", True)
    run.record(ended)
    invoke("export", tmp_path / "run", "-o", tmp_path / "best.yaml")
    assert Path(read_yaml(tmp_path / "best.yaml")["model"]).read_bytes() == weights
    assert len(Run.open(str(tmp_path / "run")).ended[0].by_class) == 3


# Its process loads this, and then asks the test's server for whatever it would download.
TO_LOOPBACK = """
import os, requests
requests.get = lambda url, get=requests.get, **options: get(os.environ["ASSETS"] + url.split("/")[-1], **options)
"""


@pytest.fixture
def assets(tmp_path, monkeypatch):
    """A folder that stands for Ultralytics' downloads, for a machine whose cache is empty."""
    (folder := tmp_path / "assets").mkdir()
    monkeypatch.syspath_prepend(write(tmp_path / "site/sitecustomize.py", TO_LOOPBACK).parent)
    monkeypatch.setenv("ARO_CACHE_DIR", str(tmp_path / "cache"))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        monkeypatch.setenv("ASSETS", f"http://127.0.0.1:{server.server_port}/")
        threading.Thread(target=server.serve_forever).start()
        yield folder
        server.shutdown()


def test_the_defaults_are_their_pretrained_nano_and_small_which_the_run_keeps(
    dataset, tiny, tmp_path, assets, monkeypatch
):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    from ultralytics import YOLO, cfg

    with pytest.raises(AroError, match=r"could not download yolo26n\.pt.*--model PATH.*--model yolo26n\.yaml"):
        new_run(dataset, tmp_path / "run", **WITHOUT_MODEL)
    assert not (tmp_path / "run").exists()

    theirs = assets / cfg.TASK2MODEL["detect"]
    start = YOLO(tiny["model"])
    first = torch.nn.init.constant_(next(start.model.parameters()), 0.5)
    start.save(theirs)
    YOLO(write(tmp_path / "wide.yaml", TINY_NETWORK.replace("32", "64"))).save(small := assets / "yolo26s.pt")
    run = new_run(dataset, tmp_path / "run", **WITHOUT_MODEL | {"epochs": 1})
    kept = [trainer_of(run).model_file(each.name, run.store.read) for each in (theirs, small)]
    assert kept == [theirs.read_bytes(), small.read_bytes()]
    nano_cost, small_cost = (trainer_of(run).cost({"model": each.name}, 100) for each in (theirs, small))
    assert nano_cost == 100 < small_cost < 200

    shutil.rmtree(assets)
    shutil.rmtree(tmp_path / "cache")
    repeated = new_run(dataset, tmp_path / "run", **WITHOUT_MODEL | {"epochs": 1})
    assert repeated.spec.options["weights"] == run.spec.options["weights"]
    *_, ended = run_trial(trainer_of(run), defaults_assignment(run, 1, 1), run.store)
    assert ended.status == "complete", ended.cause
    trained = YOLO(run.store.locate(weights_key(0))).model
    assert torch.allclose(next(trained.parameters()), first, atol=0.02)

    exported = {"model": small.name, "epochs": 1, "imgsz": 64, "seed": 0}
    exported["hyperparameters"] = trainer_of(run).hyperparameters(run.defaults)
    text = trainer_of(run).export_text(exported, ended, "", tmp_path / "best.yaml")
    assert Path(read_yaml(write(tmp_path / "best.yaml", text))["model"]).read_bytes() == kept[1]


def test_a_run_from_when_one_model_was_the_default_keeps_its_space(dataset, tmp_path):
    with mock.patch("aro_cluster.trainers.ultralytics._Process") as process:
        process().call.return_value = b"weights"
        run = new_run(dataset, tmp_path, model="yolo26n.pt", **WITHOUT_MODEL)
    assert new_run(dataset, tmp_path, **WITHOUT_MODEL).search.space.parameters == run.search.space.parameters


@pytest.mark.parametrize(
    ("text", "flags", "first", "searched"),
    [
        ("{}", {}, "yolo26n.pt", "model batch nbs"),
        ("{}", {"batch": 8}, "yolo26n.pt", "model nbs"),
        ("model: own.pt", {}, "own.pt", "batch nbs"),
        ("space: {model: own.pt, nbs: 16}", {}, "own.pt", "batch"),
        ("space: {model: [a.pt, own.pt]}", {"model": "b.pt", "batch": 8}, "b.pt", ""),
        ("model: own.pt\nspace: {model: [a.pt, own.pt]}", {}, "own.pt", "model batch nbs"),
        (
            "space: {model: {default: yolo26s.pt}, nbs: {when: {model: yolo26s.pt}}}",
            {},
            "yolo26s.pt",
            "model batch nbs",
        ),
        ("space: {nbs: {when: {model: own.pt}}}", {"model": "a.pt", "batch": 8}, "a.pt", ""),
        ("model: own.pt\nspace: {nbs: {when: {model: own.pt}}}", {"batch": 8}, "own.pt", "nbs"),
    ],
)
def test_the_model_batch_and_nbs_are_searched_unless_fixed(tmp_path, text, flags, first, searched):
    write(tmp_path / "own.pt", "")
    spec = load_spec(write(tmp_path / "spec.yaml", text), {"trainer": "ultralytics", **flags})
    parameters, defaults = ultralytics_space(spec, None)
    assert [each.name for each in parameters if each.name in ("model", "batch", "nbs")] == searched.split()
    assert spec.options["model"] == (str(tmp_path / first) if first == "own.pt" else first)
    assert defaults.get("model", first) == first


def test_a_command_without_a_model_repeats_a_run_from_before_that_default():
    assert load_spec(None, WITHOUT_MODEL, former=True) == load_spec(None, SMALL)
    assert load_spec(None, SMALL | {"model": "own.pt"}, former=True).options["model"] == "own.pt"


def test_a_trials_values_choose_its_model_and_size(dataset, tiny, tmp_path, monkeypatch):
    run = new_run(dataset, tmp_path / "run", **tiny)
    process = mock.Mock(folder=tmp_path, **{"call.return_value": ("cpu", False)})
    monkeypatch.setattr("aro_cluster.trainers.ultralytics._Process", lambda threads: process)
    for values in ({}, {"model": "yolo11s.yaml", "imgsz": 96}):
        trainer_of(run).start(
            msgspec.structs.replace(defaults_assignment(run, 1, 1), values=run.defaults | values), None
        )
    asked = [(call.args[1], call.args[2]["imgsz"], "model" in call.args[2]) for call in process.call.mock_calls]
    assert asked == [(str(tmp_path / "tiny.yaml"), 64, False), ("yolo11s.yaml", 96, False)]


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
        ({"space": {"model": []}}, "write a list"),
        ({"space": {"model": ["a/x.pt", "b/x.pt"]}}, "different file names"),
        ({"space": {"model": {"default": "x.pt"}}}, "default must be one of"),
        ({"space": {"close_mosaic": 3}}, "close_mosaic_share"),
        ({"space": {"copy_paste": {}}}, "Unknown hyperparameter"),
    ],
)
def test_mistakes_are_refused_before_a_run_exists(dataset, tmp_path, settings, message):
    with pytest.raises(AroError, match=message):
        new_run(dataset, tmp_path, **SMALL | settings)
    assert not list(tmp_path.iterdir())


def test_an_untested_release_is_refused_whatever_the_model(dataset, tmp_path, monkeypatch):
    run = new_run(dataset, tmp_path / "run", model=str(write(tmp_path / "own.yaml", "nc: 1")), **WITHOUT_MODEL)
    write(tmp_path / "site/ultralytics/__init__.py", '__version__ = "8.3.0"')
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delitem(sys.modules, "ultralytics", raising=False)
    with pytest.raises(AroError, match=r"Ultralytics 8\.3\.0 is installed"):
        new_run(dataset, tmp_path / "other", model=str(tmp_path / "own.yaml"), **WITHOUT_MODEL)
    with pytest.raises(AroError, match=r"Ultralytics 8\.3\.0 is installed"):
        trainer_of(run).check()
    assert "Ultralytics 8.3.0 is installed" in invoke("resume", tmp_path / "run").stderr
    assert not Run.open(str(tmp_path / "run")).started


def test_a_trial_that_was_given_a_gpu_does_not_train_on_the_cpu(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run = new_run(dataset, tmp_path / "run", model=str(write(tmp_path / "own.yaml", "nc: 1")), **WITHOUT_MODEL)
    with pytest.raises(UnusableGpuError):
        trainer_of(run).check(gpu=True)
    with pytest.raises(UnusableGpuError):
        trainer_of(run).start(msgspec.structs.replace(defaults_assignment(run, 1, 1), gpu=True), None)


# Its process loads this. Ultralytics then acts as on a GPU with 64 cores, until memory runs out.
AS_ON_A_GPU = """
import os, torch
from ultralytics.engine import trainer
from ultralytics.utils import checks, downloads

def note(*words):
    with open(os.environ["NOTES"], "a") as file:
        print(*words, file=file)

class OnGpu:
    def parameters(self):
        yield torch.empty(1, device="meta")

def setup(self, usual=trainer.BaseTrainer._setup_train):
    self.args.workers = self.given
    usual(self)
    note("loaders", self.train_loader.num_workers, self.test_loader.num_workers, "amp", self.amp)
    print("Prints do not disturb the answers.")
    raise torch.OutOfMemoryError("Words that no one has seen before.")

def init(self, cfg, overrides, callbacks, usual=trainer.BaseTrainer.__init__):
    self.given = overrides.get("workers", 8)
    usual(self, cfg, overrides, callbacks)

os.cpu_count = lambda: 64
trainer.BaseTrainer.__init__, trainer.BaseTrainer._setup_train = init, setup
trainer.check_amp = checks.check_amp = lambda model, usual=checks.check_amp: usual(OnGpu())
downloads.attempt_download_asset = lambda file, **_: note("download", file) if str(file).endswith(".pt") else file
"""


def test_on_a_gpu_it_downloads_nothing_keeps_to_its_cores_and_reports_a_full_device(
    dataset, tiny, tmp_path, monkeypatch
):
    run = new_run(dataset, tmp_path / "run", **tiny | {"batch": 2})
    monkeypatch.syspath_prepend(write(tmp_path / "site/sitecustomize.py", AS_ON_A_GPU).parent)
    settings = {"NOTES": tmp_path / "notes", "YOLO_CONFIG_DIR": tmp_path, "YOLO_OFFLINE": 1, "YOLO_VERBOSE": 0}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(MemoryError, match="no one has seen"):
        next(trainer_of(run).start(defaults_assignment(run, 2, 1), None).epochs())
    assert (tmp_path / "notes").read_text() == "loaders 2 2 amp True\n"


@pytest.mark.parametrize(("factor", "agrees"), [(1.0, True), (float("nan"), False), (0.0, False), (1.1, False)])
def test_mixed_precision_is_refused_where_a_convolution_goes_wrong_in_it(factor, agrees):
    class Convolution(torch.nn.Conv2d):
        def forward(self, images):
            result = super().forward(images)
            return result * factor if result.dtype == torch.float16 else result

    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 4, 4), torch.nn.BatchNorm2d(4), Convolution(4, 4, 3))
    state = torch.get_rng_state()
    assert convolutions_agree_in_fp16(model) is agrees
    assert torch.equal(state, torch.get_rng_state())
    assert model[1].num_batches_tracked == 0


def test_our_scores_of_its_detections_agree_with_its_own(learned_trial):
    ended, _ = learned_trial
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
        return list(trainer_of(run).start(assignment, None).epochs())[-1]["loss"]

    usual = loss({})
    farthest = {
        each.name: each.decode(each.encode(run.defaults[each.name]) < 0.5) for each in run.search.space.parameters
    }
    assert [name for name, value in farthest.items() if loss({name: value}) == usual] == []
