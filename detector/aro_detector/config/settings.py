"""Everything but the data that decides a training's result. This module does not import torch."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from aro_datasets.errors import AroError
from aro_detector.config.hyperparameters import effective_values
from aro_detector.families.architecture import Architecture

MAX_STRIDE = 32
MOST_EPOCHS = 100_000
DEFAULT_CONFIDENCE = 0.5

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
    """What a search and a single training have in common. Each described field is also a flag."""

    model: Annotated[
        str, Meta(description="wbi-yolosf-{n,s,m,l}, yolov5-{n,s,m,l}, msff-lite-{s,g} or yolov5-lite-{s,g}.")
    ] = "wbi-yolosf-n"
    without: Annotated[tuple[str, ...], Meta(description="Switch off this part of the model. Repeatable.")] = ()
    backbone: Annotated[str | None, Meta(description="timm/NAME: put this pretrained network under the neck.")] = (
        None
    )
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
        msgspec.structs.force_setattr(self, "without", self.architecture.without)
        if self.imgsz % MAX_STRIDE:
            nearest = round(self.imgsz / MAX_STRIDE) * MAX_STRIDE
            raise AroError(f"imgsz must be a multiple of {MAX_STRIDE}. The nearest to {self.imgsz} is {nearest}.")

    @property
    def architecture(self) -> Architecture:
        return Architecture(self.model, self.without, self.backbone)

    def train_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in TrainOptions.__struct_fields__}


class TrainSettings(TrainOptions, frozen=True, kw_only=True):
    """The settings of one training, with a checked value for each hyperparameter."""

    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None, Meta(description="CPU threads. By default, one for each core.")
    ] = None
    hyperparameters: dict[str, Any] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        msgspec.structs.force_setattr(
            self, "hyperparameters", effective_values(self.architecture, self.hyperparameters)
        )
