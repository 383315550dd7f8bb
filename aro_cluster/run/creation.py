"""Starting a run, or finding that the same command has started it before."""

from collections.abc import Callable

import msgspec

from aro_cluster.objectives.detector import detector_space, weights_to_start_from
from aro_cluster.run import journal
from aro_cluster.run.records import RunCreated, Shards
from aro_cluster.run.spec import RunSpec
from aro_cluster.run.state import DATA_FOLDER, Run
from aro_datasets.cache import content_key, publish
from aro_datasets.dataset import Dataset
from aro_datasets.errors import AroError, listed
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
    run = Run.find(store)
    if run:
        _refuse_other_search(run, spec, dataset)
    elif set(store.names()) - {DATA_FOLDER, _WEIGHTS_FOLDER, journal.FOLDER}:
        raise AroError(f"{store.location} holds other files and no run. Give a new or empty place for --out.")
    shards = _place_shards(dataset, store, on_images)
    if weights:
        publish(store, _WEIGHTS_FOLDER, weights, ".pt")
    return run or Run.create(store, RunCreated(spec, parameters, defaults, shards)), shards


def _refuse_other_search(run: Run, spec: RunSpec, dataset: Dataset) -> None:
    if spec.budget == run.search.budget:  # The run was extended, and the command says so too.
        spec = msgspec.structs.replace(spec, budget=run.spec.budget)
    spec = msgspec.structs.replace(spec, slots=run.spec.slots)  # They say how it is run, not what is searched.
    found = list(differences(msgspec.to_builtins(run.spec), msgspec.to_builtins(spec)))
    if dataset.summary.fingerprint != run.shards.manifest.summary.fingerprint:
        found.append("data: the images or labels differ")
    if found:
        raise AroError(
            listed(f"{run.store.location} holds a different search:", found)
            + "\nGive another --out, or go on with that search: `aro resume`, with --budget to extend it."
        )


def _place_shards(dataset: Dataset, store: Store, on_images: Callable[[int], None]) -> Shards:
    """Shards are used where they lie if whoever can reach the run can reach them."""
    if isinstance(dataset, ShardedDataset) and (is_remote(dataset.location) or not is_remote(store.location)):
        return Shards(dataset.location, dataset.manifest)
    return Shards(None, write_shards(dataset, open_store(store.locate(DATA_FOLDER)), on_images).manifest)
