"""Everything but the data that decides a training's result. This module does not import torch."""

from collections.abc import Container, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from aro_datasets.errors import AroError
from aro_detector.config.hyperparameters import HYPERPARAMETERS, effective_values, hyperparameters_of
from aro_detector.config.recipes import (
    DEFAULT_BACKBONE,
    DEFAULT_MODEL,
    LITE_BACKBONE,
    default_backbone,
    is_frozen_by_default,
    tuned_values,
)
from aro_detector.data import MAX_STRIDE
from aro_detector.families.architecture import FROZEN, PRETRAINED, Architecture
from aro_detector.families.hyperparameter import Value

MOST_EPOCHS = 100_000
DEFAULT_CONFIDENCE = 0.5
NO_BACKBONE = "none"

FORMER_DEFAULTS = {"model": "wbi-yolosf-n", "backbone": NO_BACKBONE, "freeze": False, "recipe": "paper"}
"""What was left unsaid in settings from before there were recipes."""

_BACKBONE_PARTS = ("frelu", "sppcsp", "rep", "bfn")
"""The parts that go when a pretrained backbone replaces the model's own."""
_NEEDS = {PRETRAINED: "a pretrained backbone and --no-freeze", FROZEN: "a pretrained backbone and --freeze"}

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Weight = Annotated[float, Meta(ge=0, le=1e6)]


class Fitness(msgspec.Struct, frozen=True):
    """The weights with which the two mAPs add up to the score that is maximised (eq. 41)."""

    map50: Weight = 0.1
    map50_95: Weight = 0.9

    def __post_init__(self) -> None:
        if not self.map50 + self.map50_95:
            raise AroError("At least one fitness weight must be above 0.")

    def of(self, metrics: Mapping[str, float]) -> float:
        return self.map50 * metrics["map50"] + self.map50_95 * metrics["map50_95"]


class TrainOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What a search and a single training have in common. Each described field is also a flag.

    Once it is made, `backbone` is a name, a folder or `none`, and `freeze` is true or false.
    """

    model: Annotated[
        str,
        Meta(
            description="wbi-yolosf-{n,s,m,l}, yolov5-{n,s,m,l}, msff-lite-{s,g} or yolov5-lite-{s,g}. "
            "Or a transformers detector to fine-tune, as hf/NAME or a folder."
        ),
    ] = DEFAULT_MODEL
    without: Annotated[tuple[str, ...], Meta(description="Switch off this part of the model. Repeatable.")] = ()
    backbone: Annotated[
        str | None,
        Meta(
            description="The pretrained network under the neck: timm/NAME, hf/NAME or a folder. none trains from "
            f"scratch. auto is {DEFAULT_BACKBONE}, or for a lite model {LITE_BACKBONE}."
        ),
    ] = "auto"
    freeze: Annotated[
        bool | None,
        Meta(description="Do not train the backbone. By default, for hf/NAME, folders and vision transformers."),
    ] = None
    recipe: Annotated[
        Literal["tuned", "paper"],
        Meta(description="The hyperparameters' defaults. tuned follows the start, the epochs and the dataset."),
    ] = "tuned"
    epochs: Annotated[int, Meta(ge=1, le=MOST_EPOCHS, description="Epochs in a training.")] = 50
    imgsz: Annotated[int, Meta(ge=64, le=4096, description="Image size in pixels, a multiple of 32.")] = 640
    seed: Annotated[int, Meta(ge=0, lt=2**32, description="Seed of all randomness.")] = 0
    weights: Annotated[str | None, Meta(description="Start from this weights file or s3:// object.")] = None
    precision: Annotated[Precision, Meta(description="auto takes the fastest that the device has.")] = "auto"
    compile: Annotated[
        bool | None, Meta(description="Use torch.compile. By default, on a GPU when the run is long enough.")
    ] = None
    graphs: Annotated[
        bool, Meta(description="Use CUDA graphs where the GPU's self-check passes. --no-graphs forces eager.")
    ] = True
    group: Annotated[
        str | None, Meta(description="Images whose names give the same match of this regex stay in one split.")
    ] = None
    resplit: Annotated[bool, Meta(description="Carve new splits from all the dataset's images.")] = False
    fitness: Fitness = Fitness()

    def __post_init__(self) -> None:
        usual, unsaid = default_backbone(self.model), self.backbone == "auto"
        chosen = usual if unsaid else self.backbone
        backbone = NO_BACKBONE if chosen is None else chosen
        msgspec.structs.force_setattr(self, "backbone", backbone)
        if self.freeze is None:
            frozen = backbone != NO_BACKBONE and is_frozen_by_default(backbone)
            msgspec.structs.force_setattr(self, "freeze", frozen)
        if self.freeze and usual and backbone == NO_BACKBONE:
            raise AroError("Only a pretrained backbone can be frozen. Leave out --freeze, or --backbone none.")
        msgspec.structs.force_setattr(self, "without", self.architecture.without)
        if unsaid and usual and (parts := [part for part in self.without if part in _BACKBONE_PARTS]):
            raise AroError(
                f"{parts[0]} is a part of {self.model}'s own backbone, which {usual} replaces by default. "
                "Add --backbone none to train that backbone from scratch."
            )
        if self.imgsz % MAX_STRIDE:
            nearest = round(self.imgsz / MAX_STRIDE) * MAX_STRIDE
            raise AroError(f"imgsz must be a multiple of {MAX_STRIDE}. The nearest to {self.imgsz} is {nearest}.")

    @property
    def architecture(self) -> Architecture:
        backbone = None if self.backbone == NO_BACKBONE else self.backbone
        return Architecture(self.model, self.without, backbone, bool(self.freeze))

    @property
    def network(self) -> str:
        """The model and its backbone, in words."""
        if self.backbone == NO_BACKBONE:
            return self.model
        return f"{self.model} on {'a frozen ' if self.freeze else ''}{self.backbone}"

    def recipe_values(self, images: int | None, epochs: int | None = None) -> dict[str, Value]:
        """What the recipe puts in place of declared defaults, for so many training images and epochs."""
        return tuned_values(self.architecture, epochs or self.epochs, images) if self.recipe == "tuned" else {}

    def refuse_idle(self, names: Container[str]) -> None:
        """Raise if one of these hyperparameters needs a pretrained backbone that is trained, or a frozen one."""
        declared = hyperparameters_of(self.architecture)
        for each in HYPERPARAMETERS:
            if each.part in _NEEDS and each.name in names and each.name not in declared:
                raise AroError(f"{each.name} needs {_NEEDS[each.part]}. It does nothing for {self.network}.")

    def train_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in TrainOptions.__struct_fields__}


def options_of(architecture: Architecture) -> dict[str, Any]:
    """The options that choose this network."""
    return {
        "model": architecture.model,
        "without": architecture.without,
        "backbone": architecture.backbone or NO_BACKBONE,
        "freeze": architecture.frozen,
    }


class Source(msgspec.Struct, frozen=True):
    """What a training keeps from its first start, whatever the hub or a later release would give."""

    revision: str | None = None
    """Of the pretrained network. `weights` is then at most a copy of that download."""
    recipe_values: dict[str, Any] | None = None
    """By default, those for a dataset of unknown size."""


class TrainSettings(TrainOptions, frozen=True, kw_only=True):
    """The settings of one training, with a checked value for each hyperparameter."""

    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None, Meta(description="CPU threads. By default, one for each core.")
    ] = None
    hyperparameters: dict[str, Any] = {}
    source: Source = Source()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_idle(self.hyperparameters)
        architecture, kept = self.architecture, self.source.recipe_values
        declared, values = hyperparameters_of(architecture), self.recipe_values(None) if kept is None else kept
        values = {name: value for name, value in values.items() if name in declared}
        msgspec.structs.force_setattr(self, "source", Source(self.source.revision, values))
        msgspec.structs.force_setattr(
            self, "hyperparameters", effective_values(architecture, values | self.hyperparameters)
        )
