"""The trainer of aro's own detectors. Torch is imported only where it is used, so the driver starts without it."""

import shlex
import threading
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from aro_cluster.run.records import Hardware, TrialEnded
from aro_cluster.run.spec import RunSpec
from aro_cluster.trainers import Assignment, RunTrainer, StartingFile, Values
from aro_cluster.trainers.space import SpaceAndDefaults, read_space
from aro_datasets.dataset.shards import ShardedDataset
from aro_datasets.schema import Summary
from aro_datasets.storage.store import open_store
from aro_detector.config.hyperparameters import hyperparameters_of
from aro_detector.config.settings import TrainOptions, TrainSettings
from aro_detector.training.starting_weights import with_model_of_weights

if TYPE_CHECKING:
    from aro_detector.data.loading import TrainingData
    from aro_detector.training.trainer import Trainer

_warm_data: dict[tuple[str, int], "TrainingData"] = {}
"""The loaded images, by fingerprint and size. It outlives the trial, because Ray reuses the worker."""
_loading = threading.Lock()


def detector_space(spec: RunSpec) -> SpaceAndDefaults:
    return read_space(spec.space, hyperparameters_of(BuiltInTrainer.settings(spec).architecture))


@dataclass
class _DetectorTraining:
    trainer: "Trainer"
    dataset: ShardedDataset

    @property
    def hardware(self) -> Hardware:
        used = self.trainer.runtime
        return Hardware(used.device_name, used.threads, used.precision, used.compiled, used.mode, used.reasons)

    @property
    def on_gpu(self) -> bool:
        return self.trainer.runtime.device.type != "cpu"

    def epochs(self) -> Generator[Mapping[str, float], None, None]:
        return self.trainer.epochs()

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
    shares_process = True

    @staticmethod
    def with_model(written: dict[str, Any], file: Path | None) -> dict[str, Any]:
        if isinstance(model := written.get("model"), str):
            return written | {"model": model.lower()}
        return with_model_of_weights(written)

    @staticmethod
    def space(spec: RunSpec, summary: Summary | None) -> SpaceAndDefaults:
        return detector_space(spec)

    @staticmethod
    def starting_file(spec: RunSpec) -> StartingFile | None:
        options: TrainOptions = BuiltInTrainer.settings(spec)
        if not (options.weights or options.backbone):
            return None
        from aro_detector.training.starting_weights import starting_weights

        data = starting_weights(options)
        return StartingFile(data, ".pt", options.model) if data else None

    def hyperparameters(self, values: Values) -> dict[str, Any]:
        """Those of the values that the trial's model has."""
        declared = hyperparameters_of(self.settings(self.spec, values).architecture)
        return {name: value for name, value in values.items() if name in declared}

    @property
    def extras(self) -> list[str]:
        return ["timm"] if self.settings(self.spec).backbone else []

    def check(self, gpu: bool = False) -> None:
        if gpu:
            from aro_detector.device.gpu import require_gpu

            require_gpu()

    def start(self, assignment: Assignment, checkpoint: bytes | None) -> _DetectorTraining:
        trainer = self._trainer(assignment)
        if checkpoint:
            trainer.restore(checkpoint, "The trial's checkpoint")
        return _DetectorTraining(trainer, self.dataset)

    def trials_at_once(self, assignment: Assignment, most: int) -> int:
        from aro_detector.training.packing import trials_at_once

        return trials_at_once(self._trainer(assignment), most)

    def exported_options(self, values: Values, trial: TrialEnded) -> dict[str, Any]:
        options: TrainOptions = self.settings(self.spec, values)
        hardware = msgspec.structs.asdict(trial.hardware[-1])
        del hardware["reasons"]
        return msgspec.to_builtins(options) | {
            "weights": options.weights and open_store(self.run_location).locate(options.weights),
            **hardware,
            "graphs": options.graphs or hardware["compile"],  # --no-graphs may have come after the trial.
        }

    def training_command(self, file: str) -> str:
        return f"aro train --hyp {shlex.quote(file)} --data SRC --out DIR"

    def _trainer(self, assignment: Assignment) -> "Trainer":
        from aro_detector.data.loading import TrainingData
        from aro_detector.training.startup import start_runtime
        from aro_detector.training.trainer import Trainer
        from aro_detector.training.weights import Weights

        spec, summary = self.spec, self.manifest.summary
        options = self.settings(spec, assignment.values).train_options()
        options |= {"seed": assignment.seed, "epochs": assignment.epochs}
        settings = TrainSettings(**options, hyperparameters=self.hyperparameters(assignment.values))
        # Each batch size is compiled anew.
        repeats = 1 if isinstance(spec.space.get("batch"), dict) else assignment.repeats
        images = summary.splits["train"].images * repeats
        start = Weights.from_bytes(self.stored(settings.weights), settings.weights) if settings.weights else None
        runtime = start_runtime(assignment.threads, settings, images, assignment.gpu, start)
        key = summary.fingerprint, settings.imgsz
        with _loading:
            if key not in _warm_data:
                _warm_data.clear()
                _warm_data[key] = TrainingData(
                    self.dataset, settings.imgsz, runtime.device, settings.hyperparameters["enhance"]
                )
        return Trainer(_warm_data[key], settings, runtime, start)
