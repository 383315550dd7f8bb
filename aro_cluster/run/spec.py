"""The run spec: one frozen type behind the YAML file and the flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from aro_cluster.search import DEFAULT_POPULATION
from aro_detector.settings import TrainOptions
from aro_detector.settings_file import convert, read_settings_file, with_model_of_weights


class RunSpec(TrainOptions, frozen=True, kw_only=True):
    budget: Annotated[int, Meta(ge=1, le=100_000, description="Full trainings' worth of epochs to spend.")] = 30
    population: Annotated[int, Meta(ge=2, le=1000, description="Number of rabbits.")] = DEFAULT_POPULATION
    slots: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None,
        Meta(description="Trials that run at once. By default, measured on GPUs, or one for four cores."),
    ] = None
    space: dict[str, Any] = {}
    """The user's changes to the default space."""


def load_spec(file: Path | None, flags: Mapping[str, Any]) -> RunSpec:
    """Flags override the file."""
    return convert(RunSpec, with_model_of_weights(read_settings_file(file) | dict(flags)), "space")
