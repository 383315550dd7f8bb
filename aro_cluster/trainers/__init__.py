"""Trainers turn a trial's values into metrics for each epoch. Each owns its options, space, checks and export."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import msgspec

from aro_cluster.run.records import Hardware, TrialEnded
from aro_cluster.run.replay import Run
from aro_cluster.run.spec import RunSpec
from aro_cluster.search.staged.levers import Levers, Network
from aro_cluster.trainers.space import SpaceAndDefaults
from aro_datasets.dataset.shards import Manifest, ShardedDataset
from aro_datasets.schema import Summary
from aro_datasets.storage.cache import fetch
from aro_datasets.storage.store import worker_store
from aro_datasets.text import to_yaml
from aro_detector.config.settings import Fitness, TrainOptions

Values = Mapping[str, Any]
"""A trial's value for each name in the space, searched or fixed."""
FITTED_LENGTH = "fitted_length"
"""The metric with which a training that must end in time says how many epochs it now has."""


class Assignment(msgspec.Struct, frozen=True):
    """What a worker is told about its trial."""

    trial: int
    seed: int
    values: dict[str, Any]
    epochs: int
    fitness: Fitness
    """Gives the fitness of metrics that hold none."""
    threads: int
    repeats: float = 1
    """About how many trials of the search this device will train."""
    stop_epochs: tuple[int, ...] = ()
    """The epochs after which the trial may be stopped."""
    scores_test: bool = False
    record: float | None = None
    """The fitness that makes its weights worth keeping. None means any."""
    gpu: bool = False
    """Whether it was given a GPU. It must then raise UnusableGpuError rather than train on the CPU."""
    seconds: float | None = None
    """If set, it ends within this time, by taking any of `lengths` in place of `epochs`."""
    lengths: tuple[int, int] = (0, 0)


class Training(Protocol):
    """One trial's training, which a trainer has started."""

    @property
    def hardware(self) -> Hardware:
        """What it runs on. Final once an epoch has ended."""

    @property
    def on_gpu(self) -> bool: ...

    def epochs(self) -> Generator[Mapping[str, float], None, None]:
        """Yields any metrics for each epoch left: with `fitness`, or with those that the fitness weights name.

        A FloatingPointError means divergence, and a MemoryError that the trial needs more of its device.
        """

    def checkpoint(self) -> bytes | None:
        """The state to go on from, or None if it could not go on from here. Called between epochs."""

    def by_class(self) -> list[float | None]:
        """Each class's AP50-95, if known. Called after the last epoch, like the two below."""

    def weights(self) -> bytes | None: ...

    def test_scores(self) -> Mapping[str, float] | None:
        """The metrics on the test split, if there is one."""


class BasicOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options that every trainer has."""

    model: str
    epochs: int
    imgsz: int

    def __post_init__(self) -> None:
        TrainOptions(imgsz=self.imgsz)  # Refuses a size that no detector takes.


class StartingFile(NamedTuple):
    """What every trial starts from. The run keeps a copy: the user's may change, or be on one machine only."""

    data: bytes
    suffix: str
    model: str
    revision: str | None = None
    """Of a pretrained network that was fetched."""


@dataclass(frozen=True)
class RunTrainer(ABC):
    """A trainer. The class reads a spec before there is a run, and an instance trains and exports for one run.

    Instances are sent to the workers, so they must be picklable.
    """

    spec: RunSpec
    run_location: str
    shards_location: str
    manifest: Manifest
    code: str | None = None
    levers: Levers | None = None

    options_type: ClassVar[type[msgspec.Struct]] = BasicOptions
    """Its keys of a spec. They include those of BasicOptions."""
    trial_options: ClassVar[tuple[str, ...]] = ("model", "imgsz", "epochs")
    """The options that a trial's value of the same name overrides."""
    export_format: ClassVar[str] = "aro"
    needs_data: ClassVar[bool] = True
    """Whether an epoch is one pass over the dataset, which must then be given."""
    uses_our_scorer: ClassVar[bool] = True
    shares_process: ClassVar[bool] = False
    """Whether the trials on a GPU are threads of one process."""
    needs_workspace: ClassVar[bool] = False
    """Whether what a trial prints and writes is collected for the run."""
    timed_epochs: ClassVar[int] = 2
    """How many epochs a dry run trains. It times the last, because the first warms up."""

    # Before there is a run.

    @staticmethod
    @abstractmethod
    def merged(written: dict[str, Any], file: Path | None, flags: Values, former: bool) -> dict[str, Any]:
        """The flags over what is `written` in the spec file, with this trainer's defaults.

        With `former`, they repeat a run from before recipes, and so take the defaults of that time.
        """

    @staticmethod
    @abstractmethod
    def space(spec: RunSpec, summary: Summary | None) -> SpaceAndDefaults:
        """What to search, and the defaults. Without `summary`, it checks the spec before the data is read."""

    @staticmethod
    def starting_file(spec: RunSpec) -> StartingFile | None:
        return None

    @staticmethod
    def with_kept_download(spec: RunSpec, run: Run) -> RunSpec | None:
        """The spec with the run's copy in place of a download. None if the spec names a file of the user's."""
        return None

    @staticmethod
    def source_code(spec: RunSpec) -> bytes | None:
        """A zip of the user's code, for the run to keep."""
        return None

    @classmethod
    def settings(cls, spec: RunSpec, values: Values | None = None) -> Any:
        """The checked `options_type` of a trial with these values, or without them the run's own."""
        chosen = {name: value for name, value in (values or {}).items() if name in cls.trial_options}
        return msgspec.convert(spec.flat() | chosen, cls.options_type)

    # Training.

    def hyperparameters(self, values: Values) -> dict[str, Any]:
        """The values that are not in the trial's `settings`."""
        return {name: value for name, value in values.items() if name not in self.trial_options}

    def cost(self, values: Values, epochs: int) -> int:
        """What a complete training takes from the budget, in epochs of a trial with the run's own settings."""
        return epochs

    def epochs_in_cycle(self, values: Values) -> int:
        """So many epochs in a row take the mean time, where some do work that others then use."""
        return 1

    @classmethod
    def network(cls, spec: RunSpec) -> str:
        """What it trains, in words."""
        return str(cls.settings(spec).model or spec.trainer)

    def network_of(self, values: Values) -> Network | None:
        """The one of a staged search's networks that these values name."""
        return self.levers.networks[self.levers.regime_of(values).network] if self.levers else None

    @property
    def description(self) -> str:
        options = self.settings(self.spec)
        return f"{self.network(self.spec)}, {options.epochs} epochs at {options.imgsz} px"

    @property
    def extras(self) -> list[str]:
        """The extras of aro-cluster that a cluster's nodes need."""
        return []

    def check_installed(self) -> None:  # noqa: B027
        """Raises if this machine lacks a package that it needs. It imports none."""

    def check(self, gpu: bool = False) -> None:
        """Raises what would keep it from starting on this machine, and with `gpu` on its visible GPU."""
        self.check_installed()

    @abstractmethod
    def start(self, assignment: Assignment, checkpoint: bytes | None) -> Training: ...

    def trials_at_once(self, assignment: Assignment, most: int) -> int:
        """How many trials like this one should share this worker's GPU."""
        return 1

    @property
    def dataset(self) -> ShardedDataset:
        return ShardedDataset(worker_store(self.shards_location), self.manifest)

    def stored(self, key: str) -> bytes:
        """A file of the run, through this machine's cache."""
        return fetch(worker_store(self.run_location), key)

    # Export.

    def exported_options(self, values: Values, trial: TrialEnded) -> dict[str, Any]:
        """What it takes to repeat the trial, besides its length, seed and hyperparameters."""
        settings = self.settings(self.spec, values)
        return {"trainer": self.spec.trainer, "model": settings.model, "imgsz": settings.imgsz}

    def export_text(self, exported: dict[str, Any], trial: TrialEnded, summary: str, output: Path | None) -> str:
        """The exported settings in `export_format`. It may put files that they need beside `output`."""
        return to_yaml(exported)

    def training_command(self, file: str) -> str | None:
        """The command that trains with an exported file."""
        return None
