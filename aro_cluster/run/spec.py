"""The run spec: what to search, for how long, and with which trainer."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, field

from aro_cluster.search import DEFAULT_POPULATION, StrategyName
from aro_datasets.errors import AroError
from aro_detector.config.settings import FORMER_DEFAULTS, MOST_EPOCHS, Fitness

DEFAULT_BUDGET, LARGEST_BUDGET = 30, 100_000
MOST_SLOTS = 4096

_UNIT_SECONDS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_DURATION_PART = r"(\d{1,6}(?:\.\d{1,6})?) ?([dhms]) ?"


def seconds_in(duration: object, name: str = "time") -> float:
    """The seconds in a duration such as 1h30m. `name` is for the error message."""
    text = str(duration).lower()
    if re.fullmatch(f"(?:{_DURATION_PART}){{1,4}}", text) and (
        seconds := sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(_DURATION_PART, text))
    ):
        return seconds
    raise AroError(
        f"{name} must be above 0 and name its units, as in 45m, 1h30m or 2d, not {str(duration)[:40]!r}."
    )


def keyed(struct: msgspec.Struct) -> dict[str, Any]:
    """A struct's values, by the keys that a file has for them."""
    return dict(zip(struct.__struct_encode_fields__, msgspec.structs.astuple(struct), strict=True))


class RunSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The settings of a search. Each described field is also a flag. trainers/specs.py loads one."""

    epochs: int
    """The length of a trial, unless its values give another."""
    seed: int = 0
    group: str | None = None
    resplit: bool = False
    fitness: Fitness = Fitness()
    trainer: Annotated[
        str, Meta(description="aro, ultralytics, or MODULE:FUNCTION. With ultralytics, --model is one of theirs.")
    ] = "aro"
    budget: Annotated[
        int,
        Meta(ge=1, le=LARGEST_BUDGET, description="Compute, in trainings of the defaults, the proof included."),
    ] = DEFAULT_BUDGET
    time: Annotated[
        str | None, Meta(description="End within this time, such as 8h. Without --budget, it is the only limit.")
    ] = None
    max_latency: Annotated[
        Annotated[float, Meta(ge=1e-3, le=1e9)] | None,
        Meta(description="Train nothing that takes more milliseconds for an image, under onnxruntime."),
    ] = None
    max_gflops: Annotated[
        Annotated[float, Meta(ge=1e-3, le=1e9)] | None,
        Meta(description="Train nothing that takes more GFLOPs for an image. By default, twice the defaults'."),
    ] = None
    latency_file: Annotated[
        str | None, Meta(description="Take latencies from this file, which `aro doctor --latency` wrote.")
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
    options: dict[str, Any] = {}
    """The trainer's own settings, which it checks and reads."""

    @classmethod
    def from_flat(cls, flat: Mapping[str, Any]) -> "RunSpec":
        """Reads the form that files and journals have, where the trainer's options stand beside the rest."""
        options = {key: value for key, value in flat.items() if key not in SEARCH_KEYS}
        return msgspec.convert({**flat, "options": options}, cls)

    @classmethod
    def from_former(cls, flat: Mapping[str, Any]) -> "RunSpec":
        """Reads a journal's spec from before recipes, with the defaults of that time."""
        stated = {key: value for key, value in flat.items() if (key, value) != ("backbone", None)}
        return cls.from_flat((FORMER_DEFAULTS if flat.get("trainer", "aro") == "aro" else {}) | stated)

    def flat(self) -> dict[str, Any]:
        return self.options | {key: value for key, value in keyed(self).items() if key in SEARCH_KEYS}

    def with_options(self, **options: Any) -> "RunSpec":
        return msgspec.structs.replace(self, options=self.options | options)

    @property
    def stops_early(self) -> bool:
        return self.strategy == "aro" if self.early_stop is None else self.early_stop

    @property
    def proof_epochs(self) -> int:
        return self.final_epochs or self.epochs

    @property
    def time_limit(self) -> float | None:
        return None if self.time is None else seconds_in(self.time)


def is_budget(budget: int, time_limit: float | None) -> bool:
    """False where only the time limits a search."""
    return not (budget == LARGEST_BUDGET and time_limit)


SEARCH_KEYS = frozenset(RunSpec.__struct_encode_fields__) - {"options"}
