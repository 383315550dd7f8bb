from pathlib import Path

import pytest
import yaml

from aro_cluster.search.space import Parameter
from aro_cluster.trainers.built_in import detector_space
from aro_cluster.trainers.specs import load_spec
from aro_datasets.errors import AroError
from aro_datasets.text import to_yaml
from aro_detector.config.hyperparameters import HYPERPARAMETERS
from aro_detector.engine.runtime import best_device, device_name
from aro_detector.training.hyp_file import load_train_settings

SPEC = """\
model: wbi-yolosf-n
backbone: none
recipe: paper
epochs: 20
budget: 7
batch: 8
fitness: {map50: 1, map50_95: 0}
space:
  lr: {low: 1e-5, high: 1e-3}
  optimizer: [adamw, sgd]
  mosaic: 0
  nms_iou: {}
  degrees: {choices: [0, 90], default: 90}
"""


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "file.yaml").write_bytes(text.encode())
        return tmp_path / "file.yaml"

    return write


@pytest.mark.parametrize("text", [SPEC, "\ufeff" + SPEC.replace("\n", "\r\n\r\n"), SPEC.upper()])
def test_a_spec_narrows_fixes_and_extends(file, text):
    spec = load_spec(file(text), {"budget": 9})
    parameters, defaults = detector_space(spec)
    searched = {each.name: each for each in parameters}
    assert (spec.epochs, spec.budget, spec.fitness.of({"map50": 0.5, "map50_95": 0.2})) == (20, 9, 0.5)
    assert searched["lr"] == Parameter("lr", 1e-5, 1e-3, log=True)
    assert searched["optimizer"].choices == ("adamw", "sgd")
    assert searched["nms_iou"] == Parameter("nms_iou", 0.3, 0.8)
    assert not {"mosaic", "batch"} & set(searched)
    assert [defaults[name] for name in ("lr", "optimizer", "mosaic", "batch", "degrees")] == [
        1e-3,
        "adamw",
        0,
        8,
        90,
    ]


def test_the_default_fitness_and_an_integer_range(file):
    spec = load_spec(file("space: {batch: {low: 8, high: 32}}"), {})
    assert spec.fitness.of({"map50": 1, "map50_95": 10}) == pytest.approx(9.1)
    assert Parameter("batch", 8, 32, log=True, integer=True) in detector_space(spec)[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "Did you mean 'epochs'"),
        ("space: {lr0: 0.1}", "Did you mean 'lr'"),
        ("space: {lr: {hihg: 0.1}}", "Did you mean 'high'"),
        ("fitness: {map5: 1}", "Did you mean 'map50'"),
        ("model: yolov5n", "Did you mean 'yolov5-n'"),
        ("space: {optimizer: adam}", "Did you mean 'adamw'"),
        ("lr: 0.1", "under `space:`"),
        ("model: yolov5-n\nspace: {aux_gain: 0.5}", "Unknown hyperparameter 'aux_gain'"),
        ("space: {lr: [0.001, 0.01]}", "a range or choices"),
        ("space: {lr: {low: 0}}", "log scale"),
        ("recipe: paper\nspace: {lr: {low: 0.5}}", "low <= high"),
        ("recipe: paper\nspace: {lr: {default: 0.5}}", "lr must be from"),
        ("space: {mosaic: {high: 2}}", "from 0 to 1, not 2"),
        ("space: {mosaic: .nan}", "from 0 to 1, not nan"),
        ("space: [lr]", "must hold"),
        ("recipe: best", "recipe: "),
        ("backbone: dinov2", "must be timm/NAME"),
        ("backbone: ''", "must be timm/NAME"),
        ("backbone: none\nfreeze: true", "Only a pretrained backbone can be frozen"),
        ("model: wbi-yolosf-n\nwithout: frelu", "Add --backbone none"),
        ("trainer: ultralytics\nfreeze: true", "`freeze` is for aro's own detectors"),
        ("trainer: module:train\nrecipe: paper", "`recipe` is for aro's own detectors"),
        ("freeze: true\nspace: {backbone_lr: 0.1}", "backbone_lr needs a pretrained backbone and --no-freeze"),
        ("batch: 2.5", "whole number"),
        ("imgsz: 300", "nearest to 300 is 288"),
        ("time: 8", "name its units"),
        ("time: 0m", "above 0"),
        ("strategy: grid", "strategy: "),
        ("epochs: 0", "epochs: "),
        ("epochs: 1\nepochs: 2", "duplicate key"),
        ("epochs: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_mistakes_are_named(file, text, message):
    with pytest.raises(AroError, match=message):
        detector_space(load_spec(file(text), {}))


@pytest.mark.parametrize(("text", "seconds"), [("45s", 45), ("1H30M", 5400), ("1.5 h", 5400), ("2d 1h", 176_400)])
def test_a_time_alone_lifts_the_default_budget(file, text, seconds):
    spec = load_spec(file(f"time: {text}"), {})
    assert (spec.time_limit, spec.budget) == (seconds, 100_000)
    assert load_spec(file(f"time: {text}"), {"budget": 9}).budget == 9


def test_written_numbers_are_numbers_to_older_yaml_readers():
    values = {"small": 1e-5, "large": 1e22, "exact": 0.1 + 0.2, "whole": 3}
    assert yaml.safe_load(to_yaml(values)) == values


@pytest.mark.parametrize(
    ("device", "flags", "expected"),
    [
        ("this", {}, (3, "bf16")),
        ("this", {"seed": 4}, (3, "bf16")),
        ("this", {"epochs": 99}, (None, "bf16")),
        ("another", {}, (None, "auto")),
        ("another", {"threads": 2, "precision": "fp16"}, (2, "fp16")),
    ],
)
def test_recorded_threads_and_precision_apply_where_they_can_repeat_the_trial(file, device, flags, expected):
    name = device_name(best_device()) if device == "this" else device
    settings = load_train_settings(
        file(to_yaml({"device": name, "threads": 3, "precision": "bf16", "seed": 4})), flags
    )
    assert (settings.threads, settings.precision) == expected


def test_a_hyp_file_carries_over_to_another_family(file):
    text = "model: wbi-yolosf-n\nhyperparameters: {lr: 0.01, aux_gain: 0.5}"
    settings = load_train_settings(file(text), {"model": "yolov5-s"})
    assert settings.hyperparameters["lr"] == 0.01
    assert "aux_gain" not in settings.hyperparameters


def test_the_manual_agrees_with_the_code(file):
    docs = Path(__file__).parents[2] / "docs"
    example = (docs / "search.md").read_text().split("```yaml")[1].split("```")[0]
    assert detector_space(load_spec(file(example), {}))[1]["scale"] == 0.2
    table = (docs / "models.md").read_text()
    assert all(f"| `{each.name}` | {each.default} |" in table for each in HYPERPARAMETERS)
