"""Trains what the table lacks, in an order that keeps it even wherever it is interrupted.

\b
    cd benchmarks && python -m table.record DATA_FOLDER scales
"""

import functools
import hashlib
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import click
import msgspec
import numpy as np
import torch
from start_rows import append_line

from aro_cluster.trainers.staged.values import moved
from aro_datasets.dataset.shards import open_dataset
from aro_datasets.schema import Dataset, Sample
from aro_detector.config.settings import Source, TrainOptions, TrainSettings
from aro_detector.data.loading import TrainingData
from aro_detector.families.yolo.models.detector import YoloDetector
from aro_detector.training.starting_weights import starting_weights
from aro_detector.training.startup import start_runtime
from aro_detector.training.trainer import DivergedError, Trainer
from aro_detector.training.weights import Weights
from table.rows import PLANS, TABLE, Row, Setting, axes_of, read_table


class _Fewer(Dataset):
    """A dataset with an even spread of its training images."""

    def __init__(self, whole: Dataset, images: int) -> None:
        self._whole, self.location, summary = whole, whole.location, whole.summary
        self._kept = set(np.linspace(0, summary.splits["train"].images - 1, images, dtype=int).tolist())
        splits = summary.splits | {"train": msgspec.structs.replace(summary.splits["train"], images=images)}
        self.summary = msgspec.structs.replace(
            summary, splits=splits, fingerprint=f"{summary.fingerprint} {images}"
        )

    def _samples(self, split: str) -> Iterator[Sample]:
        samples = enumerate(self._whole.samples(split))
        return (each for number, each in samples if split != "train" or number in self._kept)


@functools.cache
def _dataset(folder: Path, images: int | None) -> Dataset:
    return _Fewer(_dataset(folder, None), images) if images else open_dataset(str(folder))


@functools.cache
def _start(model: str, backbone: str) -> Weights | None:
    data = starting_weights(TrainOptions(model=model, backbone=backbone))
    return Weights.from_bytes(data, backbone) if data else None


def _share_frozen_features() -> None:
    """Has a CPU compute a frozen backbone's outputs once for a batch, whichever training asks."""
    compute, known = YoloDetector.frozen_features, {}

    def shared(model: YoloDetector, images: torch.Tensor) -> list[torch.Tensor]:
        if not images.is_cpu:
            return compute(model, images)
        key = hashlib.sha256(images.float().numpy().tobytes()).digest()
        if key not in known:
            known[key] = compute(model, images)
        return known[key]

    YoloDetector.frozen_features = shared


def _settings(setting: Setting, images: int) -> TrainSettings:
    options = TrainOptions(
        model=setting.model,
        backbone=setting.backbone,
        imgsz=setting.imgsz,
        epochs=setting.epochs,
        seed=setting.seed,
    )
    values, axes = options.recipe_values(images), axes_of(options, images)
    for name, move in setting.moves.items():
        values[name] = move if isinstance(move, str) else moved(*axes[name], move)
    return TrainSettings(**options.train_options(), hyperparameters=values, source=Source(recipe_values={}))


def train(setting: Setting, folder: Path) -> Row:
    dataset, start = _dataset(folder / setting.data, setting.images), _start(setting.model, setting.backbone)
    images = dataset.summary.splits["train"].images
    settings = _settings(setting, images)
    runtime = start_runtime(1, settings, images, start=start)
    data = TrainingData(dataset, settings.imgsz, runtime.device, settings.hyperparameters["enhance"])
    clock = time.process_time if runtime.device.type == "cpu" else time.monotonic
    moments, fitness = [clock()], []
    with suppress(DivergedError):
        for point in Trainer(data, settings, runtime, start).epochs():
            fitness.append(round(settings.fitness.of(point), 5))
            moments.append(clock())
    sides = (data.labels.boxes[:, 2:] - data.labels.boxes[:, :2]).prod(1).sqrt() / settings.imgsz
    values = {
        name: float(f"{value:.4g}") if isinstance(value, float) and math.isfinite(value) else value
        for name, value in settings.hyperparameters.items()
        if name in setting.moves
    }
    seconds, side = np.diff(moments).round(2).tolist(), round(sides.median().item(), 4)
    return Row(setting, images, len(data.val), side, values, runtime.device_name, fitness, seconds)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("plan", type=click.Choice(PLANS))
def main(folder: Path, plan: str) -> None:
    if plan == "hyperparameters":  # All of its trainings have one backbone.
        _share_frozen_features()
    for setting in PLANS[plan]():
        if setting not in [each.setting for each in read_table()]:
            append_line(TABLE, row := train(setting, folder))
            click.echo(f"{msgspec.structs.astuple(setting)[:6]}: {row.fitness[-1:]} in {sum(row.seconds):.0f} s")


if __name__ == "__main__":
    main()
