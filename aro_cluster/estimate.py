"""Estimates a search without running it: its whole spec, and its time from a short training on this machine."""

import itertools
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from aro_cluster.driver.assignments import defaults_assignment
from aro_cluster.driver.creation import create_or_reopen
from aro_cluster.run.replay import Run
from aro_cluster.run.spec import RunSpec
from aro_cluster.trainers.kinds import trainer_kind, trainer_of
from aro_cluster.trainers.space import written_entry
from aro_cluster.trainers.specs import written_form
from aro_cluster.tune.cluster.resources import divide
from aro_datasets.host.machine import cores
from aro_datasets.schema import Dataset, Sample
from aro_datasets.storage.store import FolderStore

_SAMPLED_IMAGES = 128


class Estimate(NamedTuple):
    """What `aro search --dry-run` prints."""

    spec: dict[str, Any]
    """Every setting and the whole space, as a spec file would give them."""
    device: str
    slots: int
    epoch_seconds: float
    seconds: float


class _Sampled(Dataset):
    """The same share of each split, so that an epoch's time scales with it."""

    def __init__(self, whole: Dataset, share: float) -> None:
        self._whole, self.location, summary = whole, whole.location, whole.summary
        splits = {
            name: msgspec.structs.replace(counts, images=math.ceil(share * counts.images))
            for name, counts in summary.splits.items()
            if name != "test"
        }
        self.summary = msgspec.structs.replace(
            summary, splits=splits, fingerprint=f"{summary.fingerprint} {share}"
        )

    def _samples(self, split: str) -> Iterator[Sample]:
        labelled = (each for each in self._whole.samples(split) if len(each.annotation.labels))
        return itertools.islice(itertools.cycle(labelled), self.summary.splits[split].images)


def estimate_of(spec: RunSpec, dataset: Dataset) -> Estimate:
    kind = trainer_kind(spec)
    share = min(_SAMPLED_IMAGES / dataset.summary.splits["train"].images, 1.0) if kind.needs_data else 1.0
    with tempfile.TemporaryDirectory() as folder:
        sampled = dataset if share == 1 else _Sampled(dataset, share)
        run = create_or_reopen(spec, sampled, FolderStore(Path(folder))).run
        parameters, defaults = kind.space(spec, dataset.summary)
        on_cpus = divide([{"CPU": cores()}], spec.slots)
        device, on_gpu, epoch_seconds = _time_an_epoch(run, on_cpus.threads)
    # Slots beyond the cores, or on one GPU, mostly take turns.
    slots = 1 if on_gpu else min(on_cpus.slots, cores())
    seconds = math.ceil(spec.budget / slots) * spec.epochs * epoch_seconds / share
    settings = written_form(spec) | {"early_stop": spec.stops_early}
    settings["space"] = defaults | {each.name: written_entry(each, defaults[each.name]) for each in parameters}
    return Estimate(settings, device, slots, epoch_seconds / share, min(seconds, spec.time_limit or math.inf))


def _time_an_epoch(run: Run, threads: int) -> tuple[str, bool, float]:
    """Trains the defaults briefly. Returns the device, whether it is a GPU, and a warm epoch's seconds."""
    trainer, defaults = trainer_of(run), defaults_assignment(run, threads, 1)
    cycle = trainer.epochs_in_cycle(defaults.values)
    epochs = trainer.timed_epochs + cycle - 1
    training = trainer.start(msgspec.structs.replace(defaults, epochs=epochs, repeats=1), None)
    with closing(training.epochs()) as points:
        moments = [time.monotonic(), *(time.monotonic() for _ in points)]
    timed = moments[-cycle - 1 :]
    return training.hardware.device, training.on_gpu, (timed[-1] - timed[0]) / cycle
