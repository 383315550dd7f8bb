"""Starting a run, or finding that the same command has started it before."""

import math
from collections.abc import Callable

import msgspec

from aro_cluster.objectives.detector import detector_space, weights_to_start_from
from aro_cluster.run import journal
from aro_cluster.run.earlier import earlier_settings
from aro_cluster.run.records import RunCreated, Shards
from aro_cluster.run.spec import RunSpec
from aro_cluster.run.state import DATA_FOLDER, Run
from aro_cluster.search import StrategyName
from aro_cluster.search.proof import LEAST_BUDGET
from aro_cluster.search.stopping import checkpoints_for
from aro_datasets.cache import content_key, publish
from aro_datasets.dataset import Dataset
from aro_datasets.errors import AroError, import_extra, listed
from aro_datasets.shards import ShardedDataset, write_shards
from aro_datasets.store import Store, is_remote, open_store
from aro_detector.settings_file import differences

_WEIGHTS_FOLDER = "weights"


def create_or_reopen(
    spec: RunSpec, dataset: Dataset, store: Store, on_images: Callable[[int], None] = lambda count: None
) -> tuple[Run, Shards]:
    """The run, and where its shards are now."""
    parameters, defaults = detector_space(spec)
    dataset.refuse_errors()
    if weights := weights_to_start_from(spec):
        # The run keeps its own copy, named by content: the user's file may change or be on this machine only.
        spec = msgspec.structs.replace(spec, weights=content_key(_WEIGHTS_FOLDER, weights, ".pt"))
    if spec.earlier_run:
        spec = msgspec.structs.replace(spec, earlier_run=open_store(spec.earlier_run).location)
    run, earlier = Run.find(store), []
    if run:
        _refuse_other_search(run, spec, dataset)
    elif set(store.names()) - {DATA_FOLDER, _WEIGHTS_FOLDER, journal.FOLDER}:
        raise AroError(f"{store.location} holds other files and no run. Give a new or empty place for --out.")
    elif spec.earlier_run:
        earlier = earlier_settings(spec.earlier_run, parameters, defaults)
    shards = _place_shards(dataset, store, on_images)
    if weights:
        publish(store, _WEIGHTS_FOLDER, weights, ".pt")
    stops = spec.strategy == "aro" if spec.early_stop is None else spec.early_stop
    checkpoints = checkpoints_for(spec.epochs) if stops else ()
    created = RunCreated(spec, parameters, defaults, shards, spec.strategy, checkpoints, earlier)
    return run or Run.create(store, created), shards


def refuse_unworkable(spec: RunSpec) -> None:
    """What can be refused without waiting for a large dataset to be read."""
    detector_space(spec)
    refuse_missing_extra(spec.strategy)
    least = math.ceil(LEAST_BUDGET * spec.proof_epochs / spec.epochs)
    if spec.final_epochs and spec.budget < least:
        raise AroError(
            f"A proof at {spec.final_epochs} epochs needs a budget of at least {least} trials of {spec.epochs}. "
            "Raise --budget, or lower --final-epochs."
        )


def refuse_missing_extra(strategy: StrategyName) -> None:
    if strategy == "tpe":
        import_extra("optuna", "tpe", "--strategy tpe")


def _refuse_other_search(run: Run, spec: RunSpec, dataset: Dataset) -> None:
    agrees = {
        "slots": True,  # They say how it is run, not what is searched.
        # The command may say what the run does now, as well as what it first said.
        "budget": spec.budget == run.budget,
        "time": spec.time_limit in (run.time_limit, run.spec.time_limit),
        "strategy": spec.strategy == run.strategy,
        "early_stop": spec.early_stop == bool(run.search.checkpoints),
        "final_epochs": spec.proof_epochs == run.spec.proof_epochs,
    }
    spec = msgspec.structs.replace(
        spec, **{name: getattr(run.spec, name) for name, same in agrees.items() if same}
    )
    found = list(differences(msgspec.to_builtins(run.spec), msgspec.to_builtins(spec)))
    if dataset.summary.fingerprint != run.shards.manifest.summary.fingerprint:
        found.append("data: the images or labels differ")
    if found:
        raise AroError(
            listed(f"{run.store.location} holds a different search:", found)
            + "\nGive another --out, or go on with that search: `aro resume`. --budget or --time extends it."
        )


def _place_shards(dataset: Dataset, store: Store, on_images: Callable[[int], None]) -> Shards:
    """Shards are used where they lie if whoever can reach the run can reach them."""
    if isinstance(dataset, ShardedDataset) and (is_remote(dataset.location) or not is_remote(store.location)):
        return Shards(dataset.location, dataset.manifest)
    return Shards(None, write_shards(dataset, open_store(store.locate(DATA_FOLDER)), on_images).manifest)
