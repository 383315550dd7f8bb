"""aro train"""

import time
from pathlib import Path
from typing import Any

import click

from aro_cluster.cli.options import EXISTING_FILE, data_option, flags_of, given, json_option
from aro_cluster.display.output import note, result, result_json
from aro_cluster.run.formatting import duration, scores
from aro_detector.config.settings import TrainSettings


@click.command()
@data_option
@click.option("--out", required=True, metavar="DIR", help="A folder for best.pt and last.pt.")
@click.option("--hyp", type=EXISTING_FILE, help="Settings from `aro export`. Flags override them.")
@flags_of(TrainSettings)
@json_option
def train(data: str, out: str, hyp: Path | None, as_json: bool, **flags: Any) -> None:
    """Train one detector. Repeating the command resumes it.

    \b
    Example:
      aro train --data my-dataset --hyp best.yaml --epochs 100 --out runs/final
    """
    from aro_cluster.display.data import read_dataset
    from aro_datasets.schema import Splitting
    from aro_datasets.storage.store import is_remote
    from aro_detector.training.folder import BEST, LAST, TrainingFolder, begun_settings
    from aro_detector.training.hyp_file import TrainRequest

    if is_remote(out):
        raise click.UsageError("--out must be a local folder.")
    request = TrainRequest(hyp, given(flags), begun_settings(Path(out)))
    dataset = read_dataset(data, Splitting(request.options.group, request.options.resplit))
    dataset.refuse_errors()
    settings = request.settings(dataset.summary.splits["train"].images)
    training = TrainingFolder(dataset, settings, Path(out))
    runtime, before = training.runtime, len(training.curve)
    note(
        f"Training {settings.network} for {settings.epochs} epochs at {settings.imgsz} px on "
        f"{runtime.device_name} ({runtime.precision}, threads: {runtime.threads})"
        + (f", after epoch {before}." if before else ".")
    )
    began = time.monotonic()
    for point in training.epochs():
        epoch, runtime = point["epoch"], training.runtime  # The mode is final once a step has run.
        if epoch == before + 1 and runtime.reasons:
            note(" ".join([f"Mode: {runtime.mode}.", *runtime.reasons]))
        left = (time.monotonic() - began) / (epoch - before) * (settings.epochs - epoch)
        note(f"Epoch {epoch}/{settings.epochs}: loss {point['loss']:.3f}, {_scores(point)}, {duration(left)} left")
    outcome = {
        "best": training.best | {"weights": training.store.locate(BEST)},
        "last": training.curve[-1] | {"weights": training.store.locate(LAST)},
    }
    if as_json:
        result_json(outcome | {"device": runtime.device_name, "mode": runtime.mode})
    else:
        result(
            "\n".join(
                f"{point['weights']}: epoch {point['epoch']}, {_scores(point)}" for point in outcome.values()
            )
        )


def _scores(point: dict[str, Any]) -> str:
    return scores(point["fitness"], point["map50"], point["map50_95"])
