"""Our own detector as an objective. Torch is imported only where it is used, so the driver starts without it."""

import threading
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from aro_cluster.objectives import Assignment
from aro_cluster.objectives.space_edits import edited_space
from aro_cluster.run.records import Hardware
from aro_cluster.run.spec import RunSpec
from aro_cluster.search.space import Parameter
from aro_datasets.cache import fetch
from aro_datasets.shards import Manifest, ShardedDataset
from aro_datasets.store import open_store
from aro_detector.hyperparameters import hyperparameters_of
from aro_detector.settings import TrainSettings

if TYPE_CHECKING:
    from aro_detector.data import TrainingData
    from aro_detector.trainer import Trainer

_warm_data: dict[tuple[str, int], "TrainingData"] = {}
"""By fingerprint and size. It outlives the trial, because Ray reuses the worker."""
_loading = threading.Lock()
_warm_store = cache(open_store)


def detector_space(spec: RunSpec) -> tuple[list[Parameter], dict[str, Any]]:
    return edited_space(hyperparameters_of(spec.architecture), spec.space)


def weights_to_start_from(spec: RunSpec) -> bytes | None:
    if not (spec.weights or spec.backbone):
        return None
    from aro_detector.starting_weights import starting_weights

    return starting_weights(spec)


@dataclass
class _DetectorTraining:
    trainer: "Trainer"
    hardware: Hardware
    dataset: ShardedDataset

    def epochs(self) -> Generator[Mapping[str, float], None, None]:
        return self.trainer.epochs()

    def checkpoint(self) -> bytes:
        return self.trainer.checkpoint()

    def test_scores(self) -> Mapping[str, float] | None:
        from aro_detector.evaluation import score_split

        test = self.dataset.summary.splits.get("test")
        return score_split(self.trainer.weights(), self.dataset, "test") if test and test.boxes else None


@dataclass(frozen=True)
class DetectorObjective:
    spec: RunSpec
    run_location: str
    shards_location: str
    manifest: Manifest

    def start(self, assignment: Assignment, checkpoint: bytes | None) -> _DetectorTraining:
        trainer = self._trainer(assignment)
        if checkpoint:
            trainer.restore(checkpoint, "The trial's checkpoint")
        runtime = trainer.blueprint.runtime
        hardware = Hardware(runtime.device_name, runtime.threads, runtime.precision, runtime.compiled)
        return _DetectorTraining(trainer, hardware, self._dataset)

    def trials_at_once(self, assignment: Assignment, most: int) -> int:
        from aro_detector.packing import trials_at_once

        return trials_at_once(self._trainer(assignment), most)

    @property
    def _dataset(self) -> ShardedDataset:
        return ShardedDataset(_warm_store(self.shards_location), self.manifest)

    def _trainer(self, assignment: Assignment) -> "Trainer":
        from aro_detector.data import TrainingData
        from aro_detector.runtime import start_runtime
        from aro_detector.trainer import Trainer
        from aro_detector.weights import Weights

        spec, summary = self.spec, self.manifest.summary
        options: dict[str, Any] = spec.train_options() | {"seed": assignment.seed, "epochs": assignment.epochs}
        settings = TrainSettings(**options, hyperparameters=assignment.values)
        # Each batch size is compiled anew.
        repeats = 1 if isinstance(spec.space.get("batch"), dict) else assignment.repeats
        runtime = start_runtime(assignment.threads, settings, summary.splits["train"].images * repeats)
        key = summary.fingerprint, spec.imgsz
        with _loading:
            if key not in _warm_data:
                _warm_data.clear()
                _warm_data[key] = TrainingData(
                    self._dataset, spec.imgsz, runtime.device, settings.hyperparameters["enhance"]
                )
        start = None
        if spec.weights:
            start = Weights.from_bytes(fetch(open_store(self.run_location), spec.weights), spec.weights)
        return Trainer(_warm_data[key], settings, runtime, start)
