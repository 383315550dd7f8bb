"""The lines of the table, and the trainings that it is meant to hold."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from scipy.stats import qmc
from start_rows import RESULTS, read_lines

from aro_cluster.search.space import Parameter
from aro_detector.config.hyperparameters import hyperparameters_of
from aro_detector.config.recipes import DEFAULT_BACKBONE, DEFAULT_MODEL, LITE_BACKBONE
from aro_detector.config.settings import TrainOptions

TABLE = RESULTS / "table.jsonl"
DATASETS = ("aquarium", "chess", "fish", "bccd")

_DEFAULT, _LITE = (DEFAULT_MODEL, DEFAULT_BACKBONE), ("yolov5-lite-s", LITE_BACKBONE)
_OTHERS = (
    (DEFAULT_MODEL, "timm/resnet18.a1_in1k"),
    (DEFAULT_MODEL, "timm/convnext_atto.d2_in1k"),
    (DEFAULT_MODEL, "none"),
    ("yolov5-s", DEFAULT_BACKBONE),
)
MOVED = (
    *("lr", "final_lr", "momentum", "weight_decay", "warmup", "ema"),
    *("box_gain", "class_gain", "object_gain", "anchor_ratio", "feature_drop"),
)
"""They change no sample, so their trainings share the frozen backbone's outputs."""
REACH = 0.35
"""The largest recorded move, as a share of the range."""
_AUGMENTING = ("mosaic", "scale", "translate", "brightness")
_SINGLE = (
    {"optimizer": "adamw"},
    {"batch": -0.25},
    dict.fromkeys(_AUGMENTING, -0.25),
    {"optimizer": "sgd"},
    {"enhance": "underwater"},
)
SHORT, LONG = (8, 160), (32, 48)
"""Epochs and images."""


class Setting(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a training is given."""

    data: str
    model: str
    backbone: str
    imgsz: int
    epochs: int
    images: int | None = None
    """So many of the training images, in place of all."""
    moves: dict[str, Any] = {}
    """Changes to the recipe: a choice, or for a number a share of its range."""
    seed: int = 0

    @property
    def network(self) -> tuple[str, str]:
        return self.model, self.backbone


class Row(msgspec.Struct, frozen=True):
    """One training, scored on the validation split."""

    setting: Setting
    images: int
    val_images: int
    box_side: float
    """The median of the root of the boxes' areas, as a share of the image's longer side."""
    hyperparameters: dict[str, Any]
    device: str
    fitness: list[float]
    seconds: list[float]
    """Both for each epoch. A CPU's seconds are CPU time on one thread. A diverged training has too few.

    Trainings on part of the images share work, and so their seconds are too low.
    """

    @property
    def final_fitness(self) -> float:
        return self.fitness[-1] if len(self.fitness) == self.setting.epochs else 0


class Axis(NamedTuple):
    """A numeric hyperparameter, along which moves are measured from the recipe's value."""

    parameter: Parameter
    start: float

    def move_to(self, value: float) -> float:
        return self.parameter.encode(self.parameter.nearest(value)) - self.parameter.encode(self.start)


def axes_of(options: TrainOptions, images: int) -> dict[str, Axis]:
    recipe, axes = options.recipe_values(images), {}
    for name, known in hyperparameters_of(options.architecture).items():
        if not known.choices:
            parameter = Parameter(name, *known.range, known.log, isinstance(known.default, int))
            axes[name] = Axis(parameter, parameter.nearest(recipe.get(name, known.default)))
    return axes


def read_table() -> list[Row]:
    return read_lines(TABLE, Row)


def scales() -> Iterator[Setting]:
    """The recipe's values, for each start, size and length."""
    main = _DEFAULT, _LITE
    small, large = ("chess", "bccd"), ("aquarium", "fish")
    for datasets, networks, imgsz, epochs in (
        (DATASETS, main, 128, 5),
        (small, main, 128, 20),
        (small, _OTHERS[:1], 128, 20),
        (small, main, 224, 5),
        (DATASETS, _OTHERS, 128, 5),
        (large, main, 128, 20),
        (large, main, 224, 5),
        (DATASETS, _OTHERS, 128, 20),
        (DATASETS, _OTHERS, 224, 5),
    ):
        for network, data in itertools.product(networks, datasets):
            yield Setting(data, *network, imgsz, epochs)


def gpu_scales() -> Iterator[Setting]:
    """As `scales`, at the sizes and lengths that only a GPU affords."""
    for epochs, imgsz in itertools.product((15, 50, 150), (320, 640)):
        for network, data in itertools.product((_DEFAULT, _LITE, *_OTHERS), DATASETS):
            yield Setting(data, *network, imgsz, epochs)


def hyperparameters() -> Iterator[Setting]:
    """The same changes on every dataset, in short trainings and in long ones on few images."""
    points = qmc.Sobol(len(MOVED), rng=0).random(64)
    moves = [dict(zip(MOVED, (REACH * (2 * each - 1)).round(2).tolist(), strict=True)) for each in points]
    first = [{}, *moves[:16], *_SINGLE]
    for (epochs, images), changes in ((SHORT, first), (LONG, first), (SHORT, moves[16:])):
        for change, data in itertools.product(changes, DATASETS):
            yield Setting(data, *_DEFAULT, 128, epochs, images, change)


PLANS = {"scales": scales, "gpu-scales": gpu_scales, "hyperparameters": hyperparameters}
