"""The run spec: one frozen type behind the YAML file and the flags."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, field

from aro_cluster.search import DEFAULT_POPULATION, StrategyName
from aro_datasets.errors import AroError
from aro_detector.settings import MOST_EPOCHS, TrainOptions
from aro_detector.settings_file import convert, read_settings_file, with_model_of_weights

DEFAULT_BUDGET, LARGEST_BUDGET = 30, 100_000

_UNIT_SECONDS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_DURATION_PART = r"(\d{1,6}(?:\.\d{1,6})?) ?([dhms]) ?"


def seconds_in(duration: object) -> float:
    text = str(duration).lower()
    if re.fullmatch(f"(?:{_DURATION_PART}){{1,4}}", text) and (
        seconds := sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(_DURATION_PART, text))
    ):
        return seconds
    raise AroError(f"time must be above 0 and name its units, as in 45m, 1h30m or 2d, not {str(duration)[:40]!r}.")


class RunSpec(TrainOptions, frozen=True, kw_only=True):
    budget: Annotated[
        int, Meta(ge=1, le=LARGEST_BUDGET, description="Full trainings' worth of epochs, the proof included.")
    ] = DEFAULT_BUDGET
    time: Annotated[
        str | None, Meta(description="End within this time, such as 8h. Without --budget, it is the only limit.")
    ] = None
    strategy: Annotated[StrategyName, Meta(description="aro is guided by a model; aro-paper is as published.")] = (
        "aro"
    )
    early_stop: Annotated[
        bool | None, Meta(description="Stop trials that are forecast to lose. By default, with the aro strategy.")
    ] = None
    final_epochs: Annotated[
        Annotated[int, Meta(ge=1, le=MOST_EPOCHS)] | None,
        Meta(description="Epochs in the proof's trainings, and in the export. By default, as in a trial."),
    ] = None
    earlier_run: Annotated[str | None, Meta(description="Start from the best settings of this run.")] = field(
        default=None, name="from"
    )
    population: Annotated[int, Meta(ge=2, le=1000, description="Number of rabbits.")] = DEFAULT_POPULATION
    slots: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None,
        Meta(description="Trials that run at once. By default, measured on GPUs, or one for four cores."),
    ] = None
    space: dict[str, Any] = {}
    """The user's changes to the default space."""

    @property
    def proof_epochs(self) -> int:
        return self.final_epochs or self.epochs

    @property
    def time_limit(self) -> float | None:
        return None if self.time is None else seconds_in(self.time)


def load_spec(file: Path | None, flags: Mapping[str, Any]) -> RunSpec:
    """Flags override the file."""
    document = with_model_of_weights(read_settings_file(file) | dict(flags))
    if "time" in document:
        seconds_in(document["time"])
        document.setdefault("budget", LARGEST_BUDGET)
    return convert(RunSpec, document, "space")
