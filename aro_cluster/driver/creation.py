"""Creates a run, or reopens the one that the same command has created before."""

import math
import shlex
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from aro_cluster.driver.earlier import earlier_settings
from aro_cluster.driver.lease import refuse_second_driver
from aro_cluster.run import journal
from aro_cluster.run.records import RunCreated, Shards
from aro_cluster.run.replay import DATA_FOLDER, Run
from aro_cluster.run.spec import RunSpec
from aro_cluster.search import StrategyName
from aro_cluster.search.proof_size import LEAST_BUDGET
from aro_cluster.search.stopping import stop_epochs_for
from aro_cluster.trainers import user_code
from aro_cluster.trainers.built_in import BuiltInTrainer
from aro_cluster.trainers.kinds import trainer_kind
from aro_cluster.trainers.network_conditions import check_network_conditions
from aro_cluster.trainers.specs import stored_form
from aro_cluster.trainers.staged.choices import is_staged
from aro_cluster.trainers.staged.levers import WEIGHTS_FOLDER, has_limit, measured
from aro_cluster.trainers.staged.values import StagedValues
from aro_datasets.dataset.shards import ShardedDataset, write_shards
from aro_datasets.errors import AroError, import_extra, listed
from aro_datasets.schema import Dataset, Summary
from aro_datasets.storage.cache import content_key, publish
from aro_datasets.storage.store import Store, is_remote, open_store
from aro_detector.config.settings_file import differences

_CODE_FOLDER = "code"


class Opened(NamedTuple):
    run: Run
    shards: Shards
    code: str | None


def create_or_reopen(
    spec: RunSpec,
    dataset: Dataset,
    store: Store,
    on_images: Callable[[int], None] = lambda count: None,
    note: Callable[[str], None] = lambda text: None,
) -> Opened:
    """Stores all that the trials need, and creates the run. Raises if the store holds a different search."""
    kind = trainer_kind(spec)
    dataset.refuse_errors()
    parameters, defaults = kind.space(spec, dataset.summary)
    run, earlier, start = Run.find(store), [], None
    if not run and set(store.names()) - {DATA_FOLDER, WEIGHTS_FOLDER, _CODE_FOLDER, journal.FOLDER}:
        raise AroError(f"{store.location} holds other files and no run. Give a new or empty place for --out.")
    if spec.earlier_run:
        spec = replace(spec, earlier_run=open_store(spec.earlier_run).location)
        earlier = [] if run else earlier_settings(spec, parameters, defaults)
    if kept := run and kind.with_kept_download(spec, run):  # Whatever the hub holds now.
        spec = kept
    else:
        start = kind.starting_file(spec)
    levers, starts = None, [start] if start else []
    if not run and (is_staged(spec) or has_limit(spec)):
        within = measured(spec, dataset, start, note)  # Refuses what is over the limit.
        if is_staged(spec):
            levers, starts = within
            parameters, defaults = StagedValues(spec, levers, dataset.summary).space(levers.defaults)
    if not run and kind is BuiltInTrainer:
        check_network_conditions(spec, levers, note)
    if start:
        key = content_key(WEIGHTS_FOLDER, start.data, start.suffix)
        spec = spec.with_options(weights=key, model=start.model)
    source = kind.source_code(spec)
    if run:
        dataset = dataset.as_stored(run.shards.manifest.summary.fingerprint)
        _refuse_other_search(run, spec, dataset, source)
    shards = _place_shards(dataset, store, on_images)
    if run:  # Its images stay scaled as its first trials saw them.
        summary = replace(shards.manifest.summary, sample_range=run.shards.manifest.summary.sample_range)
        shards = replace(shards, manifest=replace(shards.manifest, summary=summary))
    for each in starts:
        publish(store, WEIGHTS_FOLDER, each.data, each.suffix)
    code = publish(store, _CODE_FOLDER, source, ".zip") if source else None
    stop_epochs = stop_epochs_for(spec.epochs) if spec.stops_early else ()
    created = RunCreated(
        stored_form(spec),
        parameters,
        defaults,
        shards,
        spec.strategy,
        stop_epochs,
        earlier,
        code,
        limits_follow_data=True,
        revision=start.revision if start else None,
        levers=levers,
    )
    return Opened(run or Run.create(store, created), shards, code)


def refuse_unworkable(spec: RunSpec) -> None:
    """Raises for the mistakes in a spec that show without reading the dataset."""
    trainer_kind(spec).space(spec, None)
    refuse_missing_extra(spec.strategy)
    least = math.ceil(LEAST_BUDGET * spec.proof_epochs / spec.epochs)
    if spec.final_epochs and spec.budget < least and not is_staged(spec):
        raise AroError(
            f"A proof at {spec.final_epochs} epochs needs a budget of at least {least} trials of {spec.epochs}. "
            "Raise --budget, or lower --final-epochs."
        )


def refuse_missing_extra(strategy: StrategyName) -> None:
    if strategy == "tpe":
        import_extra("optuna", "tpe", "--strategy tpe")


def _refuse_other_search(run: Run, spec: RunSpec, dataset: Dataset, source: bytes | None) -> None:
    agrees = {
        **dict.fromkeys(["slots", "graphs"], True),  # These say how it is run, not what is searched.
        # The command may say what the run does now, as well as what it first said.
        "budget": spec.budget == run.budget,
        "time": spec.time_limit in (run.time_limit, run.spec.time_limit),
        "strategy": spec.strategy == run.strategy,
        "early_stop": spec.early_stop == (run.spec.stops_early if run.staged else bool(run.search.stop_epochs)),
        "final_epochs": spec.proof_epochs == run.spec.proof_epochs,
    }
    before = stored_form(run.spec)
    found = list(differences(before, stored_form(spec) | {key: before[key] for key in agrees if agrees[key]}))
    found += _data_differences(run.shards.manifest.summary, dataset.summary)
    # Until a trial has given a result, the code may be mended.
    if source and run.code and run.any_sound and content_key(_CODE_FOLDER, source, ".zip") != run.code:
        found.append(f"code: {', '.join(user_code.changed_files(run.store.read(run.code), source))} changed")
    if found:
        raise AroError(
            listed(f"{run.store.location} holds a different search:", found)
            + "\nGo on with that search with `aro resume`, which --budget or --time extends. Or give another --out"
            + f", and start from its best settings with --from {shlex.quote(run.store.location)}."
        )
    refuse_second_driver(run)


def _data_differences(before: Summary, now: Summary) -> list[str]:
    def outline(summary: Summary) -> dict[str, object]:
        splits = {name: {"images": each.images, "boxes": each.boxes} for name, each in summary.splits.items()}
        return {"classes": summary.classes, **splits}

    if before.fingerprint == now.fingerprint:
        return []
    counted = differences(outline(before), outline(now))
    return [f"data: {each}" for each in counted] or ["data: the counts agree, but some images or boxes differ"]


def _place_shards(dataset: Dataset, store: Store, on_images: Callable[[int], None]) -> Shards:
    """Writes the dataset into the run, unless it is shards that whoever can reach the run can reach."""
    if isinstance(dataset, ShardedDataset) and (is_remote(dataset.location) or not is_remote(store.location)):
        return Shards(dataset.location, dataset.manifest)
    return Shards(None, write_shards(dataset, open_store(store.locate(DATA_FOLDER)), on_images).manifest)
