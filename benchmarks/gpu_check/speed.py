"""The parts that time the default model, from scratch, beside Ultralytics, as `training.py` does."""

import math
import pickle

import training
from contenders.job import Job
from harness import write_yolo

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.host import machine
from gpu_check.commands import skip_a_hung_self_check
from gpu_check.task import Task

_ROWS = {
    "ours": f"aro {training.DEFAULT_MODEL}",
    "peer": "peer yolov5n fast",
    "ours-packed": f"aro {training.DEFAULT_MODEL} packed",
    "peer-packed": "peer yolov5n fast x4",
}
_TRIAL_TARGET, _THROUGHPUT_TARGET = 3, 5


def time_row(task: Task) -> None:
    """Times one row of `training.py`, after one epoch that warms the process."""
    skip_a_hung_self_check(task)
    dataset, sizes = open_dataset(task.data), task.sizes
    row = next(each for each in training.rows(True, machine.cores()) if each.name == _ROWS[task.part])
    if "packed" in row.options:  # Measuring more would not fit in the time.
        row = row._replace(options=row.options | {"packed": 8 if task.gpu else 2})
    data = write_yolo(dataset, task.path(task.part))
    job = Job(
        data,
        sizes.imgsz,
        sizes.batch,
        sizes.timed_epochs,
        trials=2,
        threads=machine.cores(),
        gpu=task.gpu,
        warm_up_epochs=1,
        floor=False,
    )
    result = training.measure(row, job, math.inf, task.path(task.part), quiet=False)
    task.path(f"{task.part}.pickle").write_bytes(pickle.dumps(result))
    figures = training.figures(result, job, dataset.summary.splits["train"].images)
    task.record(figures={name: value for name, value in figures.items() if value})
    _compare(task)


def _compare(task: Task) -> None:
    """Records the ratio that this row completes. Each side is taken at its best, alone or packed."""
    files = {name: task.path(f"{name}.pickle") for name in _ROWS}
    done = {name: pickle.loads(file.read_bytes()) for name, file in files.items() if file.exists()}
    if task.part == "peer" and "ours" in done:
        ours, peer = done["ours"], done["peer"]
        gains = peer.seconds / ours.seconds, peer.epoch_seconds / ours.epoch_seconds
        task.record(one_warm_trial=verdict(*gains, _TRIAL_TARGET))
    if task.part == "peer-packed" and "ours-packed" in done:
        sides = [[each for each in done.values() if each.row.peer == peer] for peer in (False, True)]
        trials = [max(each.trials_an_hour for each in side) for side in sides]
        epochs = [max(each.epochs_an_hour for each in side) for side in sides]
        task.record(trials_an_hour=verdict(trials[0] / trials[1], epochs[0] / epochs[1], _THROUGHPUT_TARGET))


def verdict(by_trials: float, by_epochs: float, target: float) -> str:
    """Says whether the target is met. The epochs must meet it too, since start-up weighs more in short trials."""
    outcome = "met" if min(by_trials, by_epochs) >= target else "missed"
    return f"{by_trials:.2f}x Ultralytics, {by_epochs:.2f}x by epochs alone: the target of {target}x is {outcome}"
