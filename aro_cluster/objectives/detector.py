"""Our own detector as an objective. Torch is imported only where it is used, so the driver starts without it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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


def detector_space(spec: RunSpec) -> tuple[list[Parameter], dict[str, Any]]:
    return edited_space(hyperparameters_of(spec.model), spec.space)


def check_weights(data: bytes, spec: RunSpec) -> None:
    from aro_detector.weights import Weights

    Weights.from_bytes(data, str(spec.weights)).refuse_other_model(spec.model)


@dataclass
class _DetectorTraining:
    trainer: "Trainer"
    hardware: Hardware

    def epochs(self) -> Iterator[Mapping[str, float]]:
        return self.trainer.epochs()

    def checkpoint(self) -> bytes:
        return self.trainer.checkpoint()


@dataclass(frozen=True)
class DetectorObjective:
    spec: RunSpec
    run_location: str
    shards_location: str
    manifest: Manifest

    def start(
        self, values: Mapping[str, Any], seed: int, threads: int, checkpoint: bytes | None
    ) -> _DetectorTraining:
        from aro_detector.data import TrainingData
        from aro_detector.runtime import start_runtime
        from aro_detector.trainer import Trainer
        from aro_detector.weights import Weights

        spec = self.spec
        runtime = start_runtime(threads, spec.precision)
        key = self.manifest.summary.fingerprint, spec.imgsz
        if key not in _warm_data:
            _warm_data.clear()
            dataset = ShardedDataset(open_store(self.shards_location), self.manifest)
            _warm_data[key] = TrainingData(dataset, spec.imgsz, runtime.device)
        start = None
        if spec.weights:
            start = Weights.from_bytes(fetch(open_store(self.run_location), spec.weights), spec.weights)
        options: dict[str, Any] = spec.train_options() | {"seed": seed}
        trainer = Trainer(_warm_data[key], TrainSettings(**options, hyperparameters=dict(values)), runtime, start)
        if checkpoint:
            trainer.restore(checkpoint, "The trial's checkpoint")
        return _DetectorTraining(trainer, Hardware(runtime.device_name, runtime.threads, runtime.precision))
