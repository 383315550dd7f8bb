"""Which network and which defaults a search and a training take, whatever the tuned values are."""

import pytest

from aro_cluster.trainers.built_in import detector_space
from aro_cluster.trainers.specs import load_spec
from aro_datasets.text import read_yaml, to_yaml
from aro_detector.config import settings as settings_module
from aro_detector.config.recipes import DEFAULT_BACKBONE, LITE_BACKBONE
from aro_detector.config.settings import TrainSettings
from aro_detector.training.hyp_file import TrainRequest, load_train_settings
from support import PAPER, invoke, new_run

TUNED = PAPER | {"recipe": "tuned"}
DECLARED = TrainSettings(**PAPER).hyperparameters
RESNET = "timm/resnet18.a1_in1k"


@pytest.fixture
def recipe(monkeypatch):
    """Stands in for the tuned values. Two of them show the epochs and the images that it was asked about."""
    values = {}

    def tuned_values(architecture, epochs, images):
        return {"degrees": epochs, "shear": images or 0} | values

    monkeypatch.setattr(settings_module, "tuned_values", tuned_values)
    return values


@pytest.fixture
def file(tmp_path):
    def write(**settings):
        (tmp_path / "file.yaml").write_text(to_yaml(settings))
        return tmp_path / "file.yaml"

    return write


@pytest.mark.parametrize(
    ("written", "flags", "expected"),
    [
        ({}, {}, (DEFAULT_BACKBONE, True, "tuned")),
        ({"model": "msff-lite-s"}, {"freeze": False}, (LITE_BACKBONE, False, "tuned")),
        ({"backbone": "None"}, {}, ("none", False, "tuned")),
        ({"backbone": "HF/Some/One", "recipe": "Paper"}, {}, ("hf/Some/One", True, "paper")),
        ({"backbone": RESNET, "freeze": False}, {"backbone": "auto"}, (DEFAULT_BACKBONE, True, "tuned")),
        ({"freeze": True}, {"backbone": RESNET}, (RESNET, True, "tuned")),
        ({"backbone": None}, {}, ("none", False, "paper")),
        ({"backbone": None, "recipe": "tuned"}, {}, ("none", False, "tuned")),
        ({"backbone": None}, {"backbone": "hf/some/one"}, ("hf/some/one", True, "paper")),
    ],
)
def test_a_search_and_a_training_choose_the_same_start(file, written, flags, expected):
    options, settings = load_spec(file(**written), flags).options, load_train_settings(file(**written), flags)
    assert (options["backbone"], options["freeze"], options["recipe"]) == expected
    assert (settings.backbone, settings.freeze, settings.recipe) == expected


@pytest.mark.parametrize("name", ["networks", "./networks/", "networks/../networks"])
def test_a_folder_is_found_beside_its_file_or_from_where_the_flag_is_given(file, tmp_path, monkeypatch, name):
    for folder in (tmp_path / "networks", tmp_path / "here/networks"):
        folder.mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    assert load_spec(file(backbone=name), {}).options["backbone"] == str(tmp_path / "networks")
    assert load_spec(file(), {"backbone": name}).options["backbone"] == str(tmp_path / "here/networks")


def test_trial_0_has_the_defaults_of_a_training_at_the_final_length(recipe, dataset, tmp_path):
    run = new_run(dataset, tmp_path, **TUNED, epochs=3, final_epochs=7)
    assert run.defaults == DECLARED | {"degrees": 7, "shear": 16}
    assert run.defaults == TrainRequest(None, TUNED | {"epochs": 7}).settings(16).hyperparameters


def test_the_papers_recipe_and_the_users_values_come_before_tuned_ones(recipe, file):
    assert (
        detector_space(load_spec(None, PAPER), 16)[1]
        == load_train_settings(None, PAPER).hyperparameters
        == DECLARED
    )
    assert detector_space(load_spec(file(space={"degrees": 1}), TUNED))[1]["degrees"] == 1
    assert load_train_settings(file(hyperparameters={"degrees": 1}), TUNED).hyperparameters["degrees"] == 1


def test_the_space_reaches_tuned_values_outside_the_usual_ranges(recipe):
    recipe |= {"lr": 0.5, "weight_decay": 0, "optimizer": "sgd"}
    parameters, defaults = detector_space(load_spec(None, TUNED))
    searched = {each.name: each for each in parameters}
    assert defaults.items() >= recipe.items()
    assert (searched["lr"].high, searched["weight_decay"].low, searched["weight_decay"].log) == (0.5, 0, False)


def test_a_training_keeps_its_defaults_when_the_recipe_changes(recipe, scenes, tmp_path):
    train = "train", "--data", scenes, "--model", "yolov5-n", "--backbone", "none", "--imgsz", 64, "--epochs", 1
    invoke(*train, "--out", tmp_path / "first")
    stored = read_yaml(tmp_path / "first/settings.yaml")
    assert stored["hyperparameters"]["shear"] == 16
    recipe |= {"shear": 2, "flipud": 0.5}
    assert "after epoch 1" in invoke(*train, "--out", tmp_path / "first").stderr
    assert read_yaml(tmp_path / "first/settings.yaml") == stored


def test_a_run_keeps_its_defaults_when_the_recipe_changes(recipe, dataset, tmp_path):
    first = new_run(dataset, tmp_path, **TUNED).defaults
    recipe |= {"shear": 2}
    assert new_run(dataset, tmp_path, **TUNED).defaults == first


def test_what_an_export_lacks_is_newer_than_it_and_takes_the_declared_default(recipe, file):
    written = TUNED | {"epochs": 9, "hyperparameters": {"lr": 0.01}}
    assert load_train_settings(file(**written), {}).hyperparameters["degrees"] == 9
    assert load_train_settings(file(**written, source={}), {}).hyperparameters == DECLARED | {"lr": 0.01}
