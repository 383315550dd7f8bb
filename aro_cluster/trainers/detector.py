"""Our own detector as an objective. Torch is imported only where it is used, so the driver starts without it."""

import threading
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from aro_cluster.run.records import Hardware
from aro_cluster.run.spec import RunSpec
from aro_cluster.trainers import Assignment
from aro_cluster.trainers.base import RunObjective, StartingFile
from aro_cluster.trainers.space_edits import SpaceAndDefaults, edited_space
from aro_datasets.dataset.shards import ShardedDataset
from aro_datasets.schema import Summary
from aro_detector.config.hyperparameters import hyperparameters_of
from aro_detector.config.settings import TrainSettings

if TYPE_CHECKING:
    from aro_detector.data.loading import TrainingData
    from aro_detector.training.trainer import Trainer

_warm_data: dict[tuple[str, int], "TrainingData"] = {}
"""By fingerprint and size. It outlives the trial, because Ray reuses the worker."""
_loading = threading.Lock()


def detector_space(spec: RunSpec) -> SpaceAndDefaults:
    return edited_space(hyperparameters_of(spec.architecture), spec.space)


@dataclass
class _DetectorTraining:
    trainer: "Trainer"
    dataset: ShardedDataset

    @property
    def hardware(self) -> Hardware:
        runtime = self.trainer.runtime
        return Hardware(
            runtime.device_name,
            runtime.threads,
            runtime.precision,
            runtime.compiled,
            runtime.mode,
            runtime.reasons,
        )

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


class DetectorObjective(RunObjective):
    shares_process = True

    @staticmethod
    def space(spec: RunSpec, summary: Summary | None) -> SpaceAndDefaults:
        return detector_space(spec)

    @staticmethod
    def starting_file(spec: RunSpec) -> StartingFile | None:
        if not (spec.weights or spec.backbone):
            return None
        from aro_detector.training.starting_weights import starting_weights

        data = starting_weights(spec)
        return StartingFile(data, ".pt", spec.model) if data else None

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

    def _trainer(self, assignment: Assignment) -> "Trainer":
        from aro_detector.data.loading import TrainingData
        from aro_detector.training.startup import start_runtime
        from aro_detector.training.trainer import Trainer
        from aro_detector.training.weights import Weights

        spec, summary = self.spec, self.manifest.summary
        options: dict[str, Any] = spec.train_options() | {"seed": assignment.seed, "epochs": assignment.epochs}
        settings = TrainSettings(**options, hyperparameters=assignment.values)
        # Each batch size is compiled anew.
        repeats = 1 if isinstance(spec.space.get("batch"), dict) else assignment.repeats
        images = summary.splits["train"].images * repeats
        runtime = start_runtime(assignment.threads, settings, images, assignment.gpu)
        key = summary.fingerprint, spec.imgsz
        with _loading:
            if key not in _warm_data:
                _warm_data.clear()
                _warm_data[key] = TrainingData(
                    self.dataset, spec.imgsz, runtime.device, settings.hyperparameters["enhance"]
                )
        start = None
        if spec.weights:
            start = Weights.from_bytes(self.stored(spec.weights), spec.weights)
        return Trainer(_warm_data[key], settings, runtime, start)
