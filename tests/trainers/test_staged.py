"""What a spec leaves to a staged search, and how its trainings get their values and length."""

import numpy as np
import pytest

from aro_cluster.search.staged.levers import LEVERS, Regime
from aro_cluster.trainers.built_in import BuiltInTrainer
from aro_cluster.trainers.specs import load_spec
from aro_cluster.trainers.staged.choices import choices_of, is_staged
from aro_cluster.trainers.staged.knowledge import knowledge
from aro_cluster.trainers.staged.length import LengthFitter
from aro_cluster.trainers.staged.values import StagedValues
from aro_datasets.errors import AroError
from aro_detector.config.hyperparameters import AUGMENTATION
from aro_detector.config.recipes import DEFAULT_BACKBONE, SEARCHED_NETWORKS
from aro_detector.config.settings import TrainSettings
from aro_detector.data.views import new_views, view_of
from staged_world import World


def choices(longer_side=4000, **flags):
    spec = load_spec(None, flags, staged=True)
    return choices_of(spec, BuiltInTrainer.settings(spec), longer_side)


@pytest.mark.parametrize(
    ("flags", "open_levers"),
    [
        ({}, LEVERS),
        ({"imgsz": 320, "epochs": 9}, ("model", "backbone")),
        ({"model": "yolov5-s", "imgsz": 320}, ("backbone", "epochs")),
        ({"freeze": False}, ("imgsz", "epochs")),
        ({"model": "yolov5-s", "imgsz": 320, "epochs": 9}, ()),
        ({"backbone": "none", "imgsz": 320, "final_epochs": 9}, ()),
        ({"strategy": "aro-paper"}, ()),
        ({"trainer": "module:train"}, ()),
    ],
)
def test_what_the_user_does_not_fix_is_searched(flags, open_levers):
    spec = load_spec(None, flags, staged=True)
    assert (tuple(spec.space), is_staged(spec)) == (open_levers, bool(open_levers))


def test_a_flag_fixes_what_the_file_opens(tmp_path):
    (file := tmp_path / "spec.yaml").write_text("imgsz: 320\nspace: {imgsz: {high: 448}, epochs: {}}")
    assert load_spec(file, {"epochs": 5}, staged=True).space.keys() == {"model", "backbone", "imgsz"}


def test_the_usual_choices():
    usual = choices()
    assert [(each.model, each.backbone) for each in usual.networks] == list(SEARCHED_NETWORKS)
    assert (usual.sizes[0], usual.sizes[-1], usual.epochs) == (96, 1024, (1, 300))
    assert (choices(700).sizes[-1], choices(300).sizes[-1]) == (768, 640)
    assert choices(space={"imgsz": {"low": 288, "high": 400 + 16}}).sizes == [288, 320, 384, 416]
    listed = choices(space={"model": ["YOLOv5-s"], "backbone": ["None", DEFAULT_BACKBONE]}).networks
    assert [(each.model, each.backbone, each.freeze) for each in listed] == [
        ("yolov5-s", "none", False),
        ("yolov5-s", DEFAULT_BACKBONE, True),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"space": {"imgsz": {"choices": [100]}}}, "multiple of 32"),
        ({"space": {"imgsz": {"lo": 64}}}, "low"),
        ({"space": {"epochs": {"choices": [5, 9]}}}, "give a range"),
        ({"space": {"epochs": {"low": 9, "high": 5}}}, "low <= high"),
        ({"space": {"model": [3]}}, "list of names"),
        ({"space": {"model": ["yolov5-q"]}}, "yolov5-"),
        ({"space": {"backbone": [f"timm/net{each}" for each in range(99)]}}, "The most is 16"),
        ({"trainer": "ultralytics", "max_latency": 5}, "for aro's own detectors"),
        ({"max_gflops": 0}, "max_gflops"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(AroError, match=message):
        choices(**flags)


@pytest.fixture
def values(dataset, tmp_path, monkeypatch):
    run = World().install(monkeypatch).create(dataset, tmp_path / "run", space={"degrees": {"high": 9}})
    return StagedValues(run.spec, run.levers, dataset.summary)


def test_short_trials_tune_what_matters_and_what_is_named_but_no_other_augmentation(values):
    def names(epochs, trials):
        return {each.name for each in values.setup(Regime(0, 128, epochs), trials, 100, []).parameters}

    assert len(names(10, 12)) == 5
    assert names(10, 1000) & AUGMENTATION == {"degrees"}
    assert {"mosaic", "batch"} <= names(60, 1000)
    assert not {"optimizer", "enhance"} & names(60, 1000)


def test_tuned_values_follow_the_recipe_to_a_longer_training(values):
    small, large = Regime(0, 128, 10), Regime(0, 320, 100)
    setup, untuned = values.setup(small, 100, 100, []), values.untuned(large)
    assert values.promoted(setup.defaults, setup, large) == untuned
    changed = {"class_gain": 7.0, "feature_drop": setup.defaults["feature_drop"] + 0.1}
    promoted = values.promoted(setup.defaults | changed, setup, large)
    assert promoted == untuned | {"class_gain": 7.0, "feature_drop": pytest.approx(0.45 + 0.1)}


def test_the_knowledge_names_real_networks_and_hyperparameters():
    known = knowledge()
    assert (known.networks[0].model, known.networks[0].backbone) == SEARCHED_NETWORKS[0]
    assert {*known.axes, *(name for each in known.openings for name in each)} <= {*TrainSettings().hyperparameters}


@pytest.mark.parametrize("reuse", [1, 2, 4, 8])
def test_new_views_are_those_that_no_earlier_epoch_shows(reuse):
    for epochs in range(1, 50):
        shown = [view_of(epoch, reuse, epochs).number for epoch in range(epochs)]
        assert new_views(reuse, epochs) == [shown.index(each) == epoch for epoch, each in enumerate(shown)]


@pytest.mark.parametrize("seed", range(20))
def test_a_training_ends_on_time_though_its_pace_was_misjudged_and_changes(seed):
    rng = np.random.default_rng(seed)
    reuse, length, change = rng.choice([1, 4]), 60, rng.uniform(0.9, 1.3)
    seconds = sum(1 + 2 * new for new in new_views(reuse, length)) * rng.uniform(0.7, 1.3)
    fitter, done, elapsed = LengthFitter(seconds, (1, 100), reuse, 0), 0, 3.0
    while done < length:
        elapsed += (1 + 2 * new_views(reuse, length)[done]) * (change if done > 15 else 1)
        done += 1
        length = fitter.length(length, done, elapsed)
    assert 0.94 < elapsed / seconds <= 1.01
