"""The arm in which Ultralytics tunes itself."""

import json
from functools import partial

from contenders.peer import closing_epochs
from contenders.peer_tune import ITERATIONS
from contest import Row, pretrained_peer

from arms.sizing import TRAININGS, Pace, filling
from arms.task import Spent, Task

_TIMED_EPOCHS = 2


def ultralytics(task: Task) -> Spent:
    row = pretrained_peer(task.job.threads)
    imgsz, epochs = filling(task.seconds / TRAININGS, partial(_pace, task, row))
    # AdamW is what tune() takes. The winner's training must name it too, or its rates would be ignored.
    first = row.options | {"optimizer": "AdamW", "close_mosaic": closing_epochs(epochs)}
    seconds = task.search("peer_tune", task.sized(imgsz, epochs, model=row.model, options=first))
    file = task.folder / ITERATIONS
    iterations = list(map(json.loads, file.read_text().splitlines())) if file.exists() else []
    if not iterations:
        raise TimeoutError("No iteration ended in the time.")
    if all(each.get("failed_datasets") for each in iterations):
        raise ChildProcessError("Every iteration failed.")
    winner = first | max(iterations, key=lambda each: each["fitness"])["hyperparameters"]
    result = task.train(row._replace(options=winner), task.sized(imgsz, epochs))
    details = {"model": row.model, "imgsz": imgsz, "epochs": epochs, "hyperparameters": winner}
    details |= {"trials": [each["fitness"] for each in iterations], "retraining_seconds": round(result.seconds)}
    return Spent(result.scores, seconds, details | result.outcomes[0].details)


def _pace(task: Task, row: Row, imgsz: int) -> Pace:
    (outcome,) = task.train(row, task.sized(imgsz, _TIMED_EPOCHS, splits=())).outcomes
    epoch = outcome.curve[-1].seconds - outcome.curve[-2].seconds
    return Pace(imgsz, epoch, outcome.cold.seconds - _TIMED_EPOCHS * epoch)
