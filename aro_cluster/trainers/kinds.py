"""The objective that a spec's `trainer` names."""

from aro_cluster.run.spec import RunSpec
from aro_cluster.run.state import Run
from aro_cluster.trainers.base import RunObjective
from aro_cluster.trainers.detector import DetectorObjective
from aro_cluster.trainers.function import FunctionObjective
from aro_cluster.trainers.ultralytics import UltralyticsObjective

_BY_NAME: dict[str, type[RunObjective]] = {"aro": DetectorObjective, "ultralytics": UltralyticsObjective}


def objective_kind(spec: RunSpec) -> type[RunObjective]:
    return _BY_NAME.get(spec.trainer, FunctionObjective)


def objective_of(run: Run) -> RunObjective:
    kind = objective_kind(run.spec)
    return kind(run.spec, run.store.location, run.shards_location, run.shards.manifest, run.code)
