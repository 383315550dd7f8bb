"""The run spec: one frozen type behind the YAML file and the flags."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, field

from aro_cluster.search import DEFAULT_POPULATION, StrategyName
from aro_datasets.errors import AroError, refuse_unknown
from aro_detector.config.settings import MOST_EPOCHS, TrainOptions
from aro_detector.config.settings_file import convert, read_settings_file
from aro_detector.training.starting_weights import with_model_of_weights

DEFAULT_BUDGET, LARGEST_BUDGET = 30, 100_000
MOST_SLOTS = 4096
OUR_DETECTORS_ONLY = ("without", "backbone", "weights", "precision", "compile", "graphs")

_UNIT_SECONDS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_DURATION_PART = r"(\d{1,6}(?:\.\d{1,6})?) ?([dhms]) ?"


def seconds_in(duration: object, name: str = "time") -> float:
    text = str(duration).lower()
    if re.fullmatch(f"(?:{_DURATION_PART}){{1,4}}", text) and (
        seconds := sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(_DURATION_PART, text))
    ):
        return seconds
    raise AroError(
        f"{name} must be above 0 and name its units, as in 45m, 1h30m or 2d, not {str(duration)[:40]!r}."
    )


class RunSpec(TrainOptions, frozen=True, kw_only=True):
    trainer: Annotated[
        str, Meta(description="aro, ultralytics, or MODULE:FUNCTION. With ultralytics, --model is one of theirs.")
    ] = "aro"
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
    plateau: Annotated[
        int, Meta(ge=0, description="Go to the proof after this many trainings without a new best. 0 is never.")
    ] = 100
    hang_time: Annotated[
        str, Meta(description="A trial has hung when silent this long, and for ten times its slowest epoch.")
    ] = "1m"
    population: Annotated[int, Meta(ge=2, le=1000, description="Number of rabbits.")] = DEFAULT_POPULATION
    slots: Annotated[
        Annotated[int, Meta(ge=1, le=MOST_SLOTS)] | None,
        Meta(description="Trials that run at once. By default, measured on GPUs, or one for four cores."),
    ] = None
    space: dict[str, Any] = {}
    """The user's changes to the default space."""

    def __post_init__(self) -> None:
        if self.trainer == "aro":
            super().__post_init__()
        else:
            self.refuse_odd_size()

    @property
    def tunes_function(self) -> bool:
        return ":" in self.trainer

    @property
    def stops_early(self) -> bool:
        return self.strategy == "aro" if self.early_stop is None else self.early_stop

    @property
    def proof_epochs(self) -> int:
        return self.final_epochs or self.epochs

    @property
    def time_limit(self) -> float | None:
        return None if self.time is None else seconds_in(self.time)


def load_spec(file: Path | None, flags: Mapping[str, Any]) -> RunSpec:
    """Flags override the file."""
    trainer = _trainer(flags.get("trainer") or read_settings_file(file).get("trainer", "aro"))
    document = read_settings_file(file, verbatim="space" if ":" in trainer else None) | dict(flags)
    document["trainer"] = trainer
    if trainer == "aro":
        document = with_model_of_weights(document)
    else:
        document["model"] = _foreign_model(document, None if "model" in flags else file)
    if "time" in document:
        seconds_in(document["time"])
        document.setdefault("budget", LARGEST_BUDGET)
    seconds_in(document.get("hang_time", "1m"), "hang_time")
    return convert(RunSpec, document, "space")


def _trainer(name: object) -> str:
    if isinstance(name, str) and re.fullmatch(r"[\w-]+(\.\w+)*:\w+", name):
        return name
    refuse_unknown([str(name).lower()], ("aro", "ultralytics"), "trainer", "Or MODULE:FUNCTION, as in train:main.")
    return str(name).lower()


def _foreign_model(document: Mapping[str, Any], file: Path | None) -> Any:
    """A model file that a spec names is relative to it."""
    for name in OUR_DETECTORS_ONLY:
        if document.get(name) not in (None, [], "auto", getattr(TrainOptions(), name)):
            raise AroError(f"`{name}` is for aro's own detectors. Give another trainer's weights as --model.")
    if document["trainer"] != "ultralytics":
        return document.get("model", "")
    model = document.get("model", "yolo11n.yaml")
    return (
        str(file.parent / model) if file and isinstance(model, str) and (file.parent / model).is_file() else model
    )
