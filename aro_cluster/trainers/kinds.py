"""Finds the trainer that a spec names."""

from aro_cluster.run.replay import Run
from aro_cluster.run.spec import RunSpec
from aro_cluster.trainers import RunTrainer
from aro_cluster.trainers.built_in import BuiltInTrainer
from aro_cluster.trainers.function import FunctionTrainer
from aro_cluster.trainers.ultralytics import UltralyticsTrainer

NAMED: dict[str, type[RunTrainer]] = {"aro": BuiltInTrainer, "ultralytics": UltralyticsTrainer}
"""Any other name is a user's MODULE:FUNCTION."""
KINDS: tuple[type[RunTrainer], ...] = (*NAMED.values(), FunctionTrainer)


def kind_named(name: str) -> type[RunTrainer]:
    return NAMED.get(name, FunctionTrainer)


def trainer_kind(spec: RunSpec) -> type[RunTrainer]:
    return kind_named(spec.trainer)


def trainer_of(run: Run) -> RunTrainer:
    kind = trainer_kind(run.spec)
    return kind(run.spec, run.store.location, run.shards_location, run.shards.manifest, run.code, run.levers)
