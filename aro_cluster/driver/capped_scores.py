"""Refuses to go on with an older run whose scores counted only 100 objects of a class in crowded images."""

import shlex

from aro_cluster.run.records import Shards
from aro_cluster.run.replay import DATA_FOLDER, Run
from aro_cluster.trainers.kinds import trainer_kind
from aro_datasets.dataset.shards import ShardedDataset
from aro_datasets.errors import AroError
from aro_datasets.storage.store import open_store
from aro_detector.scoring.limits import ORDINARY, limits_for


def refuse_capped_scores(run: Run, shards: Shards) -> None:
    """Raises if new trials would be scored by other limits than the run's earlier ones."""
    if run.limits_follow_data or not trainer_kind(run.spec).uses_our_scorer or not run.started:
        return
    dataset = ShardedDataset(open_store(shards.location or run.store.locate(DATA_FOLDER)), shards.manifest)
    scored = (split for split in ("val", "test") if split in dataset.summary.splits)
    if limits_for(sample.annotation for split in scored for sample in dataset.samples(split)) != ORDINARY:
        raise AroError(
            "An earlier release began this run, and scored only part of the objects in its crowded images. New "
            "scores could not be compared with those. Start from its best settings: repeat the search with "
            f"another --out and --from {shlex.quote(run.store.location)}."
        )
