"""What users have stored must open in every later release. Never regenerate these fixtures or values."""

import io
import json
import shutil
import zlib
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch

from aro_cluster.results.conclusion import conclusion_of
from aro_cluster.results.export import exported_settings
from aro_cluster.run.checkpoints import load_checkpoint
from aro_cluster.run.replay import Run
from aro_cluster.trainers.built_in import detector_space
from aro_cluster.trainers.specs import load_spec, stored_form
from aro_datasets.dataset.shards import open_dataset
from aro_datasets.text import read_yaml
from aro_detector.config.settings import TrainSettings
from aro_detector.engine.optimizer import FlatOptimizer
from aro_detector.engine.runtime import Runtime
from aro_detector.families.architecture import Architecture
from aro_detector.families.detector import build_model
from aro_detector.families.yolo.models.head import decode_boxes, site_table
from aro_detector.training.hyp_file import load_train_settings
from aro_detector.training.weights import Weights
from support import PAPER, SCRATCH, ToyTrainer, invoke, new_run, play

V1, V3 = (Path(__file__).parent / "fixtures" / version for version in ("v1", "v3"))
MOBILENET = "timm/mobilenetv4_conv_small.e2400_r224_in1k"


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


def test_version_2_run():
    exported = exported_settings(Run.open(str(V1.parent / "v2/run")))
    assert [exported[key] for key in ("model", "without", "compile", "seed")] == ["msff-lite-s", ("csa",), True, 7]
    assert exported["hyperparameters"]["enhance"] == "none"


def test_an_unfinished_version_1_run_goes_on_with_the_published_aro(tmp_path):
    run = Run.open(str(shutil.copytree(V1 / "run", tmp_path / "run")))
    run = play(run, ToyTrainer(tmp_path / "log"), budget=20, force=True)
    assert (run.strategy, run.search.stop_epochs, run.search.finished) == ("aro-paper", (), True)
    assert len(conclusion_of(run).fresh_runs) == 5


def test_version_3_run():
    run = Run.open(str(V3 / "run"))
    assert (run.strategy, run.search.stop_epochs, run.time_limit, run.over) == ("aro", (4, 7), 3600, True)
    assert Counter(trial.status for trial in run.ended.values()) == {"complete": 8, "stopped": 3}
    conclusion = conclusion_of(run)
    assert (conclusion.outcome, conclusion.trial, conclusion.fresh_runs) == ("better", 6, [9, 10])
    assert (conclusion.gain.low, conclusion.test["winner"]["map50"]) == pytest.approx((0.1928, 0.2599), abs=1e-4)


def test_version_4_run():
    run = Run.open(str(V1.parent / "v4/run"))
    exported = exported_settings(run)
    assert [exported[key] for key in ("backbone", "freeze", "recipe")] == [
        "hf/facebook/dinov2-small",
        True,
        "tuned",
    ]
    assert (exported["source"]["revision"], exported["hyperparameters"]["shape"]) == (run.revision, "rectangle")
    assert len(run.revision) == 40


def test_version_5_run():
    run = Run.open(str(V1.parent / "v5/run"))
    exported, conclusion = exported_settings(run), conclusion_of(run)
    assert [exported[key] for key in ("model", "imgsz", "epochs")] == ["yolov5-n", 128, 9]
    assert (run.course.finished, conclusion.fresh_runs, round(conclusion.gain.gain, 4)) == (
        True,
        [29, 30, 31, 32],
        0.0147,
    )
    assert run.levers.networks[0].ms[128] == pytest.approx(37.68, abs=0.01)
    assert run.search.space.parameters[1].when.needs == (("optimizer", ("muon",)),)


@pytest.mark.parametrize("version", ["v1", "v2", "v3", "v4", "v5"])
def test_a_stored_spec_and_its_trials_are_written_as_they_were_read(version):
    run = Run.open(str(V1.parent / version / "run"))
    created, *others = (
        json.loads(file.read_bytes())["record"] for file in sorted(V1.parent.glob(f"{version}/run/journal/*"))
    )
    written = json.loads(msgspec.json.encode(stored_form(run.spec)))
    stored = [("backbone", "none") if item == ("backbone", None) else item for item in created["spec"].items()]
    assert [item for item in written.items() if item[0] in created["spec"]] == stored
    for record in (each for each in others if each["type"] == "start"):
        assert list(msgspec.to_builtins(run.started[record["candidate"]["trial"]])) == list(record)


def tensors_by_name(model):
    """Values that depend on each tensor's name and shape alone, in place of megabytes of fixture."""
    tensors = model.state_dict()
    for name, tensor in tensors.items():
        wave = np.sin(np.arange(tensor.numel()) ** 2 * 0.37 + zlib.crc32(name.encode())).reshape(tensor.shape)
        tensor.copy_(
            torch.as_tensor(wave * 1.5 / tensor[0].numel() ** 0.5 if tensor.ndim == 4 else 0.6 + wave / 2)
        )
    return tensors


def version_1(name):
    return {"aro_weights": 1, "model": name}


def version_2(name, *without):
    return {"aro_weights": 2, "model": name, "without": without, "backbone": None, "enhance": "underwater"}


def version_3(name):
    layers = {"model_type": "dinov2", "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
    config = {"library": "transformers", "config": layers, "mean": [0.5] * 3, "deviation": [0.25] * 3}
    origin = {"revision": "0" * 40, "config": json.dumps(config)}
    start = {"backbone": "hf/someone/tiny", "frozen": True, "origin": origin}
    return {"aro_weights": 3, "model": name, **start, "shape": "rectangle", "vote": 1.0}


@pytest.mark.parametrize(
    ("header", "outputs", "layout"),
    [
        (version_1("wbi-yolosf-n"), [30.381, 35.5, 1.349, 0.92, 0.45, 0.634, 0.543], -554.62),
        (version_1("yolov5-n"), [33.434, 35.066, 1.152, 1.023, 0.428, 0.647, 0.173], -1060.54),
        (version_2("msff-lite-s"), [34.938, 31.678, 1.222, 1.515, 1.115, -0.197, 1.348], -817.04),
        (version_2("msff-lite-g"), [29.894, 36.998, 1.213, 0.797, 0.54, 1.298, 1.431], -2789.89),
        (version_2("yolov5-lite-s"), [32.952, 34.87, 1.096, 1.045, 0.573, 0.637, 0.12], -921.53),
        (version_2("yolov5-lite-g"), [33.068, 34.748, 1.315, 0.797, 0.228, 0.774, 0.579], -919.49),
        (version_2("wbi-yolosf-n", "bifpn", "frelu"), [29.537, 34.767, 1.403, 1.003, 0.466, 0.76, 0.551], -459.72),
        (
            version_2("yolov5-n") | {"backbone": "timm/test_resnet.r160_in1k"},
            [33.277, 35.52, 1.176, 1.035, 0.485, 0.615, 0.214],
            -470.19,
        ),
        (version_3("yolov5-n"), [33.139, 34.991, 1.124, 1.03, 0.448, 0.68, 0.161], -638.027),
    ],
)
def test_weights_and_checkpoints_keep_their_meaning(header, outputs, layout):
    model = build_model(msgspec.convert(header, Architecture), 2)
    cpu, file = torch.device("cpu"), io.BytesIO()
    torch.save(
        header | {"classes": ["a", "b"], "imgsz": 64, "nms_iou": 0.5, "tensors": tensors_by_name(model)}, file
    )
    weights = Weights.from_bytes(file.getvalue(), "stored.pt")
    assert weights.enhance == header.get("enhance", "none")
    assert (weights.shape, weights.decoding["vote"]) == (header.get("shape", "square"), header.get("vote", 0))
    loaded = weights.for_inference(cpu)
    raw = loaded(torch.linspace(0, 1, 3 * 64 * 64).view(1, 3, 64, 64))[0].T
    decoded = torch.cat([decode_boxes(raw[:4], site_table(loaded.anchors, 64, 64).T), raw[4:]])
    optimizer = FlatOptimizer(model, "muon", Runtime(cpu, 1, "fp32"))
    stored = optimizer.stored(optimizer.state)
    torch.testing.assert_close(optimizer.restored(stored), optimizer.state, rtol=0, atol=0)
    flat = stored["weights"].double()
    assert decoded.mean(1).tolist() == pytest.approx(outputs, abs=2e-3)
    assert (flat @ torch.linspace(-1, 1, len(flat)).double().mul(999).sin()).item() == pytest.approx(
        layout, abs=0.05
    )


@pytest.mark.parametrize("lacks", [(), ("without", "backbone", "compile", "graphs", "enhance", "copy_paste")])
def test_a_command_from_before_recipes_goes_on_in_its_folder(tmp_path, lacks):
    command = "train", "--data", V1 / "dataset", "--out", tmp_path, "--imgsz", 64, "--epochs", 1
    first = invoke(*command, "--model", "wbi-yolosf-n", *SCRATCH).stdout
    lines = (V3 / "settings.yaml").read_text().splitlines(keepends=True)
    (tmp_path / "settings.yaml").write_text(
        "".join(each for each in lines if each.split(":")[0].strip() not in lacks)
    )
    for again in (invoke(*command), invoke(*command)):
        assert (again.stdout, "after epoch 1" in again.stderr) == (first, True), again.stderr
    assert "recipe: was paper, is now tuned" in invoke(*command, "--recipe", "tuned").stderr


@pytest.mark.parametrize(
    ("name", "flags"),
    [("timm-run", ["--backbone", MOBILENET]), ("ultralytics-run", ["--trainer", "ultralytics"])],
)
def test_a_command_from_before_recipes_goes_on_with_its_run(tmp_path, name, flags):
    run = play(Run.open(str(shutil.copytree(V3 / name, tmp_path / "run"))), ToyTrainer(tmp_path / "log"))
    command = "search", "--data", V1 / "dataset", "--out", run.store.location, "--epochs", 3, "--budget", 1, *flags
    done = invoke(*command)
    assert (done.exit_code, Run.open(run.store.location).ended) == (0, run.ended), done.stderr


def test_an_export_and_a_spec_from_before_recipes_mean_scratch_and_the_papers_values():
    settings, written = load_train_settings(V3 / "export.yaml", {}), read_yaml(V3 / "export.yaml")
    declared = TrainSettings(**PAPER).hyperparameters
    assert settings.train_options().items() >= PAPER.items()
    assert settings.hyperparameters == declared | written["hyperparameters"]
    spec = load_spec(V3 / "spec.yaml", {})
    assert spec.options.items() >= PAPER.items()
    assert detector_space(spec)[1] == declared
    assert declared.items() >= read_yaml(V3 / "settings.yaml")["hyperparameters"].items()
