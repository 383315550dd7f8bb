"""The tuned recipe, over every kind of start."""

import itertools

import pytest

from aro_detector.config.hyperparameters import hyperparameters_of
from aro_detector.config.settings import TrainOptions

STARTS = [
    {},
    {"freeze": False},
    {"backbone": "none"},
    {"model": "wbi-yolosf-n"},
    {"model": "msff-lite-s"},
    {"model": "hf/facebook/detr-resnet-50", "freeze": True},
]


@pytest.mark.parametrize("start", STARTS, ids=str)
def test_its_values_are_the_models_own_and_lie_where_a_search_looks(start):
    options = TrainOptions(**start)
    declared = hyperparameters_of(options.architecture)
    for images, epochs in itertools.product((None, 1, 400, 10**6), (1, 12, 50, 10**5)):
        for name, value in options.recipe_values(images, epochs).items():
            each = declared[name]
            assert each.check(value) == value
            assert each.choices or each.range[0] <= value <= each.range[1]


def test_longer_runs_augment_more_and_runs_of_more_steps_take_smaller_ones():
    short, long, large = (TrainOptions().recipe_values(*each) for each in ((400, 10), (400, 100), (40_000, 10)))
    assert short["mosaic"] == large["mosaic"] < long["mosaic"]
    assert short["lr"] > long["lr"] > large["lr"]
    assert (short["reuse"], long["reuse"], large["reuse"]) == (2, 4, 1)


def test_a_transformer_is_trained_more_slowly_than_a_convolutional_backbone():
    assert TrainOptions(freeze=False).recipe_values(400)["backbone_lr"] == 0.01
    assert "backbone_lr" not in TrainOptions(backbone="timm/resnet18.a1_in1k").recipe_values(400)


def test_the_papers_recipe_and_hub_detectors_keep_their_declared_rates():
    assert TrainOptions(recipe="paper").recipe_values(400) == {}
    assert TrainOptions(model="hf/facebook/detr-resnet-50").recipe_values(400) == {"shape": "rectangle"}
