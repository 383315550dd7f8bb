"""The trainer of aro's own detectors. Torch is imported only where it is used, so the driver starts without it."""

import dataclasses
import math
import shlex
import threading
import time
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from aro_cluster.run.records import Hardware, TrialEnded
from aro_cluster.run.replay import Run
from aro_cluster.run.spec import RunSpec
from aro_cluster.search.staged.beliefs import table_of, work_of
from aro_cluster.search.staged.levers import LEVERS, NETWORK_KEYS
from aro_cluster.trainers import FITTED_LENGTH, Assignment, RunTrainer, StartingFile, Values
from aro_cluster.trainers.space import SpaceAndDefaults, read_space
from aro_cluster.trainers.staged.choices import choices_of, is_staged
from aro_cluster.trainers.staged.length import LengthFitter
from aro_datasets.dataset.shards import ShardedDataset
from aro_datasets.schema import Summary
from aro_datasets.storage.store import open_store
from aro_detector.config.hyperparameters import HYPERPARAMETERS, hyperparameters_of
from aro_detector.config.settings import NO_BACKBONE, Source, TrainOptions, TrainSettings
from aro_detector.families.hyperparameter import Hyperparameter, Value
from aro_detector.training.merged_settings import merged_settings

if TYPE_CHECKING:
    from aro_detector.data.loading import TrainingData
    from aro_detector.training.trainer import Trainer
    from aro_detector.training.weights import Weights

_warm_data: dict[tuple[str, int], "TrainingData"] = {}
"""The loaded images, by fingerprint and size. It outlives the trial, because Ray reuses the worker."""
_warm_start: dict[str, "Weights"] = {}
"""Likewise the starting weights, by their key, which is a digest."""
_loading = threading.Lock()


def detector_space(spec: RunSpec, images: int | None = None, levers: Values | None = None) -> SpaceAndDefaults:
    """The defaults are those that `aro train` would take at the length of the proof and the export.

    `levers` name another network, size and length than the spec's.
    """
    options: TrainOptions = BuiltInTrainer.settings(spec, levers)
    declared, written = hyperparameters_of(options.architecture), spec.space
    if is_staged(spec):
        of_others = {*LEVERS, *(each.name for each in HYPERPARAMETERS)} - declared.keys()
        written = {name: entry for name, entry in written.items() if name not in of_others}
    options.refuse_idle(written)
    for name, value in options.recipe_values(images, None if levers else spec.proof_epochs).items():
        declared[name] = _with_default(declared[name], value)
    return read_space(written, declared, {name: getattr(options, name) for name in NETWORK_KEYS})


def start_of(options: TrainOptions) -> StartingFile | None:
    """Reads or downloads what a training with these options starts from."""
    from aro_detector.training.starting_weights import starting_weights

    if not (data := starting_weights(options)):
        return None
    from aro_detector.training.weights import Weights

    origin = None if options.weights else Weights.from_bytes(data, options.network).architecture.origin
    return StartingFile(data, ".pt", options.model, origin.revision if origin else None)


def _with_default(declared: Hyperparameter, value: Value) -> Hyperparameter:
    """The declaration with another default, and a range that reaches it."""
    default = declared.check(value)
    if isinstance(default, str):
        return dataclasses.replace(declared, default=default)
    low, high = min(declared.range[0], default), max(declared.range[1], default)
    return dataclasses.replace(declared, default=default, range=(low, high), log=declared.log and low > 0)


@dataclass
class _DetectorTraining:
    trainer: "Trainer"
    dataset: ShardedDataset
    fitter: LengthFitter | None
    began: float

    @property
    def hardware(self) -> Hardware:
        used = self.trainer.runtime
        return Hardware(used.device_name, used.threads, used.precision, used.compiled, used.mode, used.reasons)

    @property
    def on_gpu(self) -> bool:
        return self.trainer.runtime.device.type != "cpu"

    def epochs(self) -> Generator[Mapping[str, float], None, None]:
        trainer = self.trainer
        with closing(trainer.epochs()) as points:
            for point in points:
                if self.fitter and len(trainer.curve) < trainer.settings.epochs:
                    elapsed = time.monotonic() - self.began
                    trainer.set_length(self.fitter.length(trainer.settings.epochs, len(trainer.curve), elapsed))
                if self.fitter:
                    point[FITTED_LENGTH] = trainer.settings.epochs  # The checkpoint holds this very point.
                yield point

    def checkpoint(self) -> bytes:
        return self.trainer.checkpoint()

    def by_class(self) -> list[float | None]:
        return self.trainer.by_class()

    def weights(self) -> bytes:
        return self.trainer.weights().to_bytes()

    def test_scores(self) -> Mapping[str, float] | None:
        from aro_detector.inference.evaluation import score_split

        test = self.dataset.summary.splits.get("test")
        return score_split(self.trainer.weights(), self.dataset, "test") if test and test.boxes else None


class BuiltInTrainer(RunTrainer):
    """Trains aro's own detectors, in the worker's process."""

    options_type = TrainOptions
    trial_options = LEVERS
    shares_process = True

    @staticmethod
    def merged(written: dict[str, Any], file: Path | None, flags: Values, former: bool) -> dict[str, Any]:
        return merged_settings(written, file, flags, former)

    @staticmethod
    def space(spec: RunSpec, summary: Summary | None) -> SpaceAndDefaults:
        if is_staged(spec):
            choices_of(spec, BuiltInTrainer.settings(spec))
        return detector_space(spec, summary.splits["train"].images if summary else None)

    @staticmethod
    def starting_file(spec: RunSpec) -> StartingFile | None:
        return start_of(BuiltInTrainer.settings(spec))

    @staticmethod
    def with_kept_download(spec: RunSpec, run: Run) -> RunSpec | None:
        if spec.options["weights"]:
            return None
        stored = run.spec.options
        # Runs from before recipes record no revision.
        downloaded = run.revision or (run.predates_recipes and stored.get("backbone") != NO_BACKBONE)
        return spec.with_options(weights=stored.get("weights") if downloaded else None)

    @classmethod
    def network(cls, spec: RunSpec) -> str:
        return str(cls.settings(spec).network)

    @classmethod
    def settings(cls, spec: RunSpec, values: Values | None = None) -> Any:
        if values and values.get("backbone", spec.options["backbone"]) != spec.options["backbone"]:
            spec = spec.with_options(freeze=None)
        return super().settings(spec, values)

    def cost(self, values: Values, epochs: int) -> int:
        if not self.levers:
            return epochs
        return math.ceil(round(work_of(self.levers, table_of([self.levers.regime_of(values)]))[0], 6))

    def epochs_in_cycle(self, values: Values) -> int:
        return int(values.get("reuse", 1))

    def hyperparameters(self, values: Values) -> dict[str, Any]:
        """Those of the values that the trial's model has."""
        declared = hyperparameters_of(self.settings(self.spec, values).architecture)
        return {name: value for name, value in values.items() if name in declared}

    def check(self, gpu: bool = False) -> None:
        if gpu:
            from aro_detector.device.gpu import require_gpu

            require_gpu()

    def start(self, assignment: Assignment, checkpoint: bytes | None) -> _DetectorTraining:
        began, fitter = time.monotonic(), None
        trainer = self._trainer(assignment)
        if checkpoint:
            trainer.restore(checkpoint, "The trial's checkpoint")
            trainer.set_length(int(trainer.curve[-1].get(FITTED_LENGTH, assignment.epochs)))
        if assignment.seconds is not None:
            splits, reuse = self.manifest.summary.splits, self.epochs_in_cycle(assignment.values)
            testing = splits["test"].images / splits["train"].images if "test" in splits else 0
            fitter = LengthFitter(assignment.seconds, assignment.lengths, reuse, testing * assignment.scores_test)
        return _DetectorTraining(trainer, self.dataset, fitter, began)

    def trials_at_once(self, assignment: Assignment, most: int) -> int:
        from aro_detector.training.packing import trials_at_once

        return trials_at_once(self._trainer(assignment), most)

    def exported_options(self, values: Values, trial: TrialEnded) -> dict[str, Any]:
        options = self._options(values)
        hardware = msgspec.structs.asdict(trial.hardware[-1])
        del hardware["reasons"]
        return msgspec.to_builtins(options) | {
            "weights": options.weights and open_store(self.run_location).locate(options.weights),
            **hardware,
            "graphs": options.graphs or hardware["compile"],  # --no-graphs may have come after the trial.
        }

    def training_command(self, file: str) -> str:
        return f"aro train --hyp {shlex.quote(file)} --data SRC --out DIR"

    def _options(self, values: Values) -> TrainOptions:
        """A trial's options, with the run's copy of its own network's start."""
        options: TrainOptions = self.settings(self.spec, values)
        network = self.network_of(values)
        return msgspec.structs.replace(options, weights=network.weights) if network else options

    def _starting_weights(self, key: str) -> "Weights":
        from aro_detector.training.weights import Weights

        with _loading:
            if key not in _warm_start:
                _warm_start.clear()
                _warm_start[key] = Weights.from_bytes(self.stored(key), key)
            return _warm_start[key]

    def _trainer(self, assignment: Assignment) -> "Trainer":
        from aro_detector.data.loading import TrainingData
        from aro_detector.training.startup import start_runtime
        from aro_detector.training.trainer import Trainer

        spec, summary = self.spec, self.manifest.summary
        options = self._options(assignment.values).train_options()
        options |= {"seed": assignment.seed, "epochs": assignment.epochs}
        # The values hold the run's own recipe. What they lack is newer than the run.
        options["source"] = Source(recipe_values={})
        settings = TrainSettings(**options, hyperparameters=self.hyperparameters(assignment.values))
        # Each batch size is compiled anew.
        repeats = 1 if isinstance(spec.space.get("batch"), dict) else assignment.repeats
        images = summary.splits["train"].images * repeats
        start = self._starting_weights(settings.weights) if settings.weights else None
        runtime = start_runtime(assignment.threads, settings, images, assignment.gpu, start)
        key = summary.fingerprint, settings.imgsz
        with _loading:
            if key not in _warm_data:
                _warm_data.clear()
                _warm_data[key] = TrainingData(
                    self.dataset, settings.imgsz, runtime.device, settings.hyperparameters["enhance"]
                )
        return Trainer(_warm_data[key], settings, runtime, start)
