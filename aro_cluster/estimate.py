"""Estimates a search without running it: its whole spec, and its time from a short training on this machine."""

import itertools
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from aro_cluster.display.output import note
from aro_cluster.display.plan import choice_lines, plan_lines
from aro_cluster.driver.assignments import defaults_assignment
from aro_cluster.driver.creation import create_or_reopen
from aro_cluster.run.replay import Run
from aro_cluster.run.spec import RunSpec
from aro_cluster.search.staged.beliefs import Timing, table_of, work_of
from aro_cluster.search.staged.choices import RACE_SHARE
from aro_cluster.search.staged.outlook import Left, Seen, outlook_of, probe
from aro_cluster.trainers import Assignment
from aro_cluster.trainers.kinds import trainer_kind, trainer_of
from aro_cluster.trainers.space import written_entry
from aro_cluster.trainers.specs import written_form
from aro_cluster.trainers.staged.knowledge import unit_length
from aro_cluster.trainers.staged.values import StagedValues
from aro_cluster.tune.cluster.resources import divide
from aro_datasets.host.machine import cores
from aro_datasets.schema import Dataset, Sample
from aro_datasets.storage.store import FolderStore

_SAMPLED_IMAGES = 128
_AFTER_RACE = 1 - RACE_SHARE


class Estimate(NamedTuple):
    """What `aro search --dry-run` prints."""

    spec: dict[str, Any]
    """Every setting and the whole space, as a spec file would give them."""
    device: str
    slots: int
    epoch_seconds: float
    seconds: float
    plan: tuple[str, ...] = ()
    """A staged search's choices, and what it expects to do."""


class _Sampled(Dataset):
    """The same share of each split, so that an epoch's time scales with it."""

    def __init__(self, whole: Dataset, share: float) -> None:
        self._whole, self.location, summary = whole, whole.location, whole.summary
        splits = {
            name: replace(counts, images=math.ceil(share * counts.images))
            for name, counts in summary.splits.items()
            if name != "test"
        }
        self.summary = replace(summary, splits=splits, fingerprint=f"{summary.fingerprint} {share}")

    def _samples(self, split: str) -> Iterator[Sample]:
        labelled = (each for each in self._whole.samples(split) if len(each.annotation.labels))
        return itertools.islice(itertools.cycle(labelled), self.summary.splits[split].images)


def estimate_of(spec: RunSpec, dataset: Dataset) -> Estimate:
    kind = trainer_kind(spec)
    share = min(_SAMPLED_IMAGES / dataset.summary.splits["train"].images, 1.0) if kind.needs_data else 1.0
    with tempfile.TemporaryDirectory() as folder:
        sampled = dataset if share == 1 else _Sampled(dataset, share)
        run = create_or_reopen(spec, sampled, FolderStore(Path(folder)), note=note).run
        on_cpus = divide([{"CPU": cores()}], spec.slots)
        timed = defaults_assignment(run, on_cpus.threads, 1)
        if run.levers:
            values = StagedValues(run.spec, run.levers, sampled.summary)
            timed = replace(timed, values=values.untuned(probe(run.levers, run.levers.defaults.network)))
        device, on_gpu, epoch_seconds = _time_an_epoch(run, timed)
    # Slots beyond the cores, or on one GPU, mostly take turns.
    slots = 1 if on_gpu else min(on_cpus.slots, cores())
    if run.levers:
        return _staged(run, dataset, Estimate(written_form(spec), device, slots, epoch_seconds / share, 0), on_gpu)
    parameters, defaults = kind.space(spec, dataset.summary)
    seconds = math.ceil(spec.budget / slots) * spec.epochs * epoch_seconds / share
    settings = written_form(spec) | {"early_stop": spec.stops_early}
    settings["space"] = defaults | {each.name: written_entry(each, defaults[each.name]) for each in parameters}
    return Estimate(settings, device, slots, epoch_seconds / share, min(seconds, spec.time_limit or math.inf))


def _staged(run: Run, dataset: Dataset, timed: Estimate, on_gpu: bool) -> Estimate:
    """Plans as the search would after its first trial, whose epoch `timed` has, but without that trial's score."""
    assert run.levers
    spec, first = run.spec, probe(run.levers, run.levers.defaults.network)
    levers = replace(run.levers, unit_length=unit_length(dataset.summary.splits["train"].images))
    pace = timed.epoch_seconds / work_of(levers, table_of([first._replace(epochs=1)]))[0]
    frozen_share = None if on_gpu else StagedValues(spec, levers, dataset.summary).frozen_share
    seen = Seen(timings=[Timing(first, pace, 0)], frozen_share=frozen_share)
    epochs, seconds = spec.budget * spec.epochs, spec.time_limit or math.inf
    left = Left(epochs if run.has_budget else math.inf, seconds, timed.slots)
    seen = seen._replace(defaults=outlook_of(levers, seen, left).defaults())
    after_race = left._replace(epochs=left.epochs * _AFTER_RACE, seconds=seconds * _AFTER_RACE)
    plan = *choice_lines(levers), *plan_lines(outlook_of(levers, seen, after_race))
    return timed._replace(epoch_seconds=pace, seconds=min(pace * epochs / timed.slots, seconds), plan=plan)


def _time_an_epoch(run: Run, defaults: Assignment) -> tuple[str, bool, float]:
    """Trains briefly. Returns the device, whether it is a GPU, and a warm epoch's seconds."""
    trainer = trainer_of(run)
    cycle = trainer.epochs_in_cycle(defaults.values)
    epochs = trainer.timed_epochs + cycle - 1
    training = trainer.start(replace(defaults, epochs=epochs, repeats=1), None)
    with closing(training.epochs()) as points:
        moments = [time.monotonic(), *(time.monotonic() for _ in points)]
    timed = moments[-cycle - 1 :]
    return training.hardware.device, training.on_gpu, (timed[-1] - timed[0]) / cycle
