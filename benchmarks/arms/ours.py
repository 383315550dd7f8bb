"""The arms that train our detectors: by our search, by Optuna's, and without a search."""

import json
import subprocess
import sys
from functools import partial

import msgspec
from contenders.aro_train import detections_by_split
from contenders.optuna_search import TRIALS, Tried
from contest import Row, scores_of
from start_rows import read_lines

from arms.sizing import LEAST_EPOCHS, TRAININGS, Pace, filling
from arms.task import Spent, Task
from aro_cluster import api
from aro_detector.config.recipes import SEARCHED_NETWORKS
from aro_detector.training.weights import Weights

_TIMED_SIZE = 160


def aro(task: Task) -> Spent:
    run, data = task.folder / "run", task.job.data
    command = "search", "--data", data, "--out", run, "--time", f"{task.seconds / 60:g}m"
    seconds = task.run("aro_cluster", *command, limit=2 * task.seconds + 60)
    status = json.loads(subprocess.check_output([sys.executable, "-m", "aro_cluster", "status", run, "--json"]))
    weights = Weights.from_bytes((run / "best.pt").read_bytes(), "best.pt")
    kept = {key: status[key] for key in ("conclusion", "seconds_used", "trials")}
    architecture = weights.architecture
    chosen = {"model": architecture.model, "backbone": architecture.backbone, "imgsz": weights.imgsz}
    return Spent(scores_of(data, detections_by_split(task.job, weights)), seconds, chosen | kept)


def optuna(task: Task) -> Spent:
    paces = [_pace(task, network, _TIMED_SIZE) for network in SEARCHED_NETWORKS]
    options = {"paces": paces, "longest": task.seconds / TRAININGS}
    seconds = task.search("optuna_search", msgspec.structs.replace(task.job, options=options))
    trials = read_lines(task.folder / TRIALS, Tried)
    if not (complete := [each for each in trials if len(each.fitness) == each.settings["epochs"]]):
        raise TimeoutError("No trial completed in the time.")
    winner = max(complete, key=lambda each: each.fitness[-1]).settings
    result = task.train(Row("winner", "", winner, "aro_train"), task.sized(winner["imgsz"], winner["epochs"]))
    outline = [
        [
            *(each.settings[key] for key in ("model", "backbone", "imgsz", "epochs")),
            len(each.fitness),
            *each.fitness[-1:],
        ]
        for each in trials
    ]
    return Spent(result.scores, seconds, winner | {"trials": outline, "retraining_seconds": round(result.seconds)})


def none(task: Task) -> Spent:
    model, backbone = network = SEARCHED_NETWORKS[0]
    imgsz, epochs = filling(task.seconds, partial(_pace, task, network))
    settings = {"model": model, "backbone": backbone, "imgsz": imgsz, "epochs": epochs}
    result = task.train(Row("default", "", settings, "aro_train"), task.sized(imgsz, epochs))
    return Spent(result.scores, result.outcomes[0].cold.seconds, settings)


def _pace(task: Task, network: tuple[str, str], imgsz: int) -> Pace:
    """As `aro search --dry-run` times it."""
    model, backbone = network
    fixed = {"model": model, "backbone": backbone, "imgsz": imgsz, "epochs": LEAST_EPOCHS, "slots": 1}
    return Pace(imgsz, api.estimate(data=task.job.data, **fixed).epoch_seconds)
