"""Finds the trainer that a spec names."""

from aro_cluster.run.spec import RunSpec
from aro_cluster.run.state import Run
from aro_cluster.trainers import Objective
from aro_cluster.trainers.detector import DetectorObjective
from aro_cluster.trainers.function import FunctionObjective
from aro_cluster.trainers.ultralytics import UltralyticsObjective

NAMED: dict[str, type[Objective]] = {"aro": DetectorObjective, "ultralytics": UltralyticsObjective}
"""Any other name is a user's MODULE:FUNCTION."""
KINDS: tuple[type[Objective], ...] = (*NAMED.values(), FunctionObjective)


def kind_named(name: str) -> type[Objective]:
    return NAMED.get(name, FunctionObjective)


def objective_kind(spec: RunSpec) -> type[Objective]:
    return kind_named(spec.trainer)


def objective_of(run: Run) -> Objective:
    kind = objective_kind(run.spec)
    return kind(run.spec, run.store.location, run.shards_location, run.shards.manifest, run.code)
