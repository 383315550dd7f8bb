"""Checks the `when` conditions that a new search of the built-in detectors puts on the model and the backbone."""

from collections.abc import Callable

from aro_cluster.run.spec import RunSpec
from aro_cluster.search.staged.levers import NETWORK_KEYS, Levers
from aro_cluster.trainers.built_in import BuiltInTrainer
from aro_cluster.trainers.conditions import needs_of
from aro_datasets.errors import AroError
from aro_detector.config.settings import TrainOptions


def check_network_conditions(spec: RunSpec, levers: Levers | None, note: Callable[[str], None]) -> None:
    """Notes each entry that holds for none of the networks, and raises if it names one that cannot exist."""
    networks = levers.networks if levers else [BuiltInTrainer.settings(spec)]
    for name, entry in spec.space.items():
        needs = {key.lower(): values for key, values in needs_of(name, entry, None).items()}
        named = [key for key in NETWORK_KEYS if key in needs]
        try:
            for model in needs.get("model", ()):
                TrainOptions(model=str(model))
            for backbone in needs.get("backbone", ()):
                TrainOptions(backbone=str(backbone))
        except AroError as error:
            raise AroError(f"{name}: in `when`: {error}") from error
        if not any(all(getattr(each, key) in needs[key] for key in named) for each in networks):
            note(f"The space's {name} is left out: its `when` holds for none of the networks that are searched.")
