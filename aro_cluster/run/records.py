"""The records of a journal. These types are its stored format."""

from typing import Any, Literal

import msgspec

from aro_cluster.search import StrategyName
from aro_cluster.search.history import Candidate
from aro_cluster.search.proof_size import ProofSize
from aro_cluster.search.space import Parameter
from aro_cluster.search.staged.levers import Levers
from aro_cluster.search.staged.stages import Stage
from aro_datasets.dataset.shards import Manifest

FORMAT_VERSION = 5

TrialStatus = Literal["complete", "stopped", "diverged", "failed", "timed_out"]
Curve = list[dict[str, float]]
"""For each epoch: the trainer's metrics, `fitness` and `seconds`."""


def seconds_of(curve: Curve) -> float:
    return sum(point["seconds"] for point in curve)


class Hardware(msgspec.Struct, frozen=True):
    """What a trial was trained on, and how."""

    device: str
    threads: int
    precision: str
    compile: bool = False
    mode: str | None = None
    """How our own trainer ran its step."""
    reasons: tuple[str, ...] = ()
    """What the device's self-check found."""


class Shards(msgspec.Struct, frozen=True):
    location: str | None
    """None for the run's own `data` folder, wherever the run is moved to."""
    manifest: Manifest


class RunCreated(msgspec.Struct, frozen=True, tag="run"):
    """The first record. It spells out the space and the defaults, which a later release may change."""

    spec: dict[str, Any]
    """A RunSpec in its flat form."""
    parameters: list[Parameter]
    defaults: dict[str, Any]
    shards: Shards
    strategy: StrategyName = "aro-paper"
    """The default is the one that runs had before there was a choice."""
    stop_epochs: tuple[int, ...] = msgspec.field(default=(), name="checkpoints")
    """The epochs after which a trial may be stopped."""
    earlier: list[dict[str, Any]] = []
    """The settings taken over with --from."""
    code: str | None = None
    """The key of the source of the user's training function."""
    limits_follow_data: bool = False
    """Without it, scores counted at most 100 objects of a class in an image."""
    revision: str | None = None
    """Of the pretrained network, if the spec's `weights` is the run's copy of a download."""
    levers: Levers | None = None
    """What a staged search chooses among. `defaults` then names a network, size and length too."""

    @property
    def predates_recipes(self) -> bool:
        return "recipe" not in self.spec


class DriverStarted(msgspec.Struct, frozen=True, tag="driver"):
    """A process took the run over."""

    id: str
    host: str
    pid: int
    process_start: float
    budget: int
    slots: int | None
    moved_shards: Shards | None = None
    time: float = 0.0
    time_limit: float | None = None
    """Seconds, for all drivers together."""
    mended_code: str | None = None
    address: str | None = None
    graphs: bool | None = None
    """In place of the spec's, from now on."""


class Planned(msgspec.Struct, frozen=True, tag="plan"):
    """The search goes on up to `limit` epochs in all, and then a proof of this size follows."""

    limit: int
    proof: ProofSize | None
    time: float


class StageBegan(msgspec.Struct, frozen=True, tag="stage"):
    """A staged search went on to its next stage."""

    stage: Stage
    time: float


class TimeRanOut(msgspec.Struct, frozen=True, tag="deadline"):
    """The time limit passed before the search had finished."""

    time: float


class TrialStarted(msgspec.Struct, frozen=True, tag="start", omit_defaults=True):
    """The search chose a trial."""

    candidate: Candidate
    seed: int
    time: float
    epochs: int | None = None
    """Its length, if that is not the spec's."""
    cost: int | None = None
    """What it takes from the budget if it completes, if that is not its length."""
    spare: float | None = None
    """If set, it fits its length so as to end this many seconds before the run's time limit."""


class TrialPassed(msgspec.Struct, frozen=True, tag="pass"):
    """A trial reached a stop epoch, and goes on."""

    trial: int
    epoch: int
    fitness: float
    time: float


class TrialEnded(msgspec.Struct, frozen=True, tag="end"):
    """A trial ended, and will not be run again."""

    trial: int
    status: TrialStatus
    curve: Curve
    time: float
    hardware: list[Hardware] = []
    """More than one if the trial went on from a checkpoint on other hardware."""
    cause: str | None = None
    traceback: str | None = None
    test: dict[str, float] | None = None
    """The defaults and a proof's trainings are scored on the test split. No decision reads this."""
    by_class: list[float | None] = []
    """The last epoch's AP50-95, in the order of the dataset's classes."""
    host: str | None = None
    resumed: bool = False
    out_of_memory: bool = False

    @property
    def fitness(self) -> float | None:
        return self.final("fitness")

    @property
    def seconds(self) -> float:
        return seconds_of(self.curve)

    @property
    def broke(self) -> bool:
        """Whether it ended through a fault."""
        return self.status in ("diverged", "failed", "timed_out")

    def final(self, metric: str) -> float | None:
        """The metric after the last epoch, if the trial completed and gave it."""
        return self.curve[-1].get(metric) if self.status == "complete" else None


Record = RunCreated | DriverStarted | Planned | StageBegan | TimeRanOut | TrialStarted | TrialPassed | TrialEnded
