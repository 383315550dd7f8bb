"""The parts that run a command of ours, from scratch unless they say otherwise.

Each checks its result, and where it ran.
"""

import io
import itertools
import json
import math
import statistics
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from contest import SCRATCH

from aro_cluster import cli
from aro_cluster.run.replay import Run
from aro_datasets.dataset.shards import open_dataset
from aro_detector.config.settings import DEFAULT_CONFIDENCE, TrainOptions
from gpu_check.results import OUT_OF_TIME
from gpu_check.task import Task

_OPTIONS, _FROM_SCRATCH = TrainOptions(**SCRATCH), ("--backbone", "none")
_AQUARIUM_TARGET = 0.52
_PREDICTED_IMAGES = 16
_MAP_TOLERANCE = 0.01
"""The difference allowed between the validation in training and `aro eval`."""


def doctor(task: Task) -> None:
    sizes = "--imgsz", task.sizes.imgsz, "--batch", task.sizes.batch
    report = json.loads(_aro(task, "doctor", *_FROM_SCRATCH, *sizes, "--no-compile", "--json"))
    task.record(**report)
    _require_mode(task, report["check"], "graphs")


def compiled_self_check(task: Task) -> None:
    """Runs the self-check of a long search. `aro doctor --compile` would compile again, to measure speed."""
    from aro_detector.engine.runtime import wished_mode
    from aro_detector.training.startup import start_runtime

    skip_a_hung_self_check(task)
    runtime = start_runtime(None, _OPTIONS, math.inf)
    check = {
        "device": runtime.device_name,
        "mode": runtime.mode,
        "packs": runtime.packs,
        "reasons": runtime.reasons,
    }
    task.record(check=check)
    compiles = wished_mode(runtime.device, _OPTIONS, math.inf).compiled  # Not on a CPU or an old GPU.
    _require_mode(task, check, "compiled with graphs" if compiles else "graphs")


def skip_a_hung_self_check(task: Task) -> None:
    """Lets later trainings run unchecked if the self-check hung in `aro doctor`, since they would hang too."""
    if task.facts_of("doctor").get("status") == OUT_OF_TIME:
        from aro_detector.engine.runtime import best_device, wished_mode
        from aro_detector.training.self_check import cache
        from aro_detector.training.self_check.checker import CheckResult

        device, options = best_device(), _OPTIONS
        unchecked = CheckResult(wished_mode(device, options), reasons=("It was not checked.",))
        key = cache._key(device, options.architecture, unchecked.mode)
        task.record(self_check=cache._kept(key, lambda: unchecked, False, "Skipping the self-check").reasons)


def _require_mode(task: Task, check: dict[str, Any], fastest: str) -> None:
    if task.gpu:
        task.require(_is_gpu(check["device"]), "It ran on the CPU.")
        task.require(check["mode"] == fastest, f"The self-check fell back from the mode {fastest!r}.")
        task.require(check["packs"], "The self-check refused to pack trials.")


def train(task: Task) -> None:
    skip_a_hung_self_check(task)
    _train(task, *_FROM_SCRATCH, "--epochs", task.sizes.train_epochs, "--batch", task.sizes.batch)


def train_pretrained(task: Task) -> None:
    _train_default(task, task.sizes.train_epochs)


def accuracy(task: Task) -> None:
    """A whole training of the default, scored by its last epoch."""
    score = _train_default(task, task.sizes.accuracy_epochs)["map50_95"]
    outcome = "met" if score >= _AQUARIUM_TARGET else "missed"
    task.record(last_epoch=f"mAP50-95 {score:.3f}: the target for Aquarium, {_AQUARIUM_TARGET}, is {outcome}")


def _train_default(task: Task, epochs: int) -> dict[str, Any]:
    """Compiling would not fit in the time."""
    return _train(task, *(["--backbone", task.start] if task.start else []), "--epochs", epochs, "--no-compile")


def _train(task: Task, *flags: object) -> dict[str, Any]:
    """Checks a training, and returns its last epoch."""
    folder = task.path(task.part)
    places = "--data", task.data, "--out", folder
    report = json.loads(_aro(task, "train", *places, "--imgsz", task.sizes.imgsz, *flags, "--json"))
    best, losses = report["best"], pq.read_table(folder / "epochs.parquet")["loss"].to_pylist()
    task.record(first_loss=losses[0], last_loss=losses[-1], map50=best["map50"], map50_95=best["map50_95"])
    task.record(mode=report["mode"])
    _require_gpu_used(task)
    task.require(losses[-1] < losses[0] and best["map50"] > 0, "It learned nothing.")
    return report["last"]


def evaluate(task: Task) -> None:
    scores = json.loads(_aro(task, "eval", _weights(task), "--data", task.data, "--json"))
    task.record(**{name: scores[name] for name in ("device", "map50", "map50_95", "confidence")})
    _require_gpu_used(task)
    if trained := _training(task):
        task.require(abs(scores["map50"] - trained["map50"]) <= _MAP_TOLERANCE, "Its mAP50 is not the training's.")


def predict(task: Task) -> None:
    source, out = task.path("images"), task.path("predictions")
    source.mkdir()
    for number, sample in enumerate(itertools.islice(open_dataset(task.data).samples("val"), _PREDICTED_IMAGES)):
        (source / f"{number}{Path(sample.name).suffix}").write_bytes(sample.image)
    # So short a training is sure of nothing, so the threshold follows the one that scored best.
    best = task.facts_of("eval").get("confidence") if _training(task) else None
    threshold = DEFAULT_CONFIDENCE if best is None else max(0.8 * best, 0.001)
    _aro(task, "predict", _weights(task), source, "--out", out, "--conf", threshold, "--heatmaps")
    boxes = pq.read_table(out / "predictions.parquet").num_rows
    task.record(boxes=boxes)
    _require_gpu_used(task)
    task.require(boxes or best is None, "It found nothing.")


def search(task: Task) -> None:
    """Runs a search that chooses how many trials run at once. If that is one, it is extended with two."""
    skip_a_hung_self_check(task)
    folder, sizes = task.path("search"), task.sizes
    lengths = "--imgsz", sizes.search_imgsz, "--epochs", sizes.search_epochs, "--budget", sizes.budget
    _aro(task, "search", "--data", task.data, "--out", folder, "--batch", sizes.batch, *_FROM_SCRATCH, *lengths)
    if _checked_search(task, folder) < 2:
        task.record(extended="with --slots 2, because it ran one trial at a time")
        _aro(task, "resume", folder, "--budget", 2 * sizes.budget, "--slots", 2)
        task.require(_checked_search(task, folder) > 1, "No two trials ran at once.")
    _aro(task, "export", folder)


def _checked_search(task: Task, folder: Path) -> int:
    """Checks the search in that folder, and returns the most trials that were training at one time."""
    trials = Run.open(str(folder)).ended.values()
    spans = [(each.time - each.seconds, each.time) for each in trials]
    middles = [statistics.mean(span) for span in spans]
    at_once = max(sum(start <= middle <= end for start, end in spans) for middle in middles)
    hardware = [place for each in trials for place in each.hardware]
    task.record(
        trials=Counter(each.status for each in trials),
        at_once=at_once,
        hardware=Counter(f"{each.device}, {each.precision}, {each.mode}" for each in hardware),
    )
    failed = [each for each in trials if each.status in ("failed", "timed_out")]
    for each in failed:
        print(each.traceback or each.cause)
    task.require(not failed, f"Trials failed: {sorted({str(each.cause) for each in failed})}")
    task.require(not task.gpu or all(_is_gpu(each.device) for each in hardware), "A trial ran on the CPU.")
    return at_once


def _aro(task: Task, *arguments: object) -> str:
    """Runs a command and returns what it printed. In this process, so that its use of the GPU can be seen."""
    print("aro", *arguments)
    stream = io.TextIOWrapper(io.BytesIO(), "utf-8")
    try:
        with redirect_stdout(stream):
            status = cli.main([*map(str, arguments)], "aro", standalone_mode=False)
    finally:
        stream.seek(0)
        print((printed := stream.read())[:3000])
    task.require(not status, f"aro {arguments[0]} ended with status {status}.")
    return printed


def _is_gpu(device_name: str) -> bool:
    return device_name.endswith("(cuda)")


def _require_gpu_used(task: Task) -> None:
    import torch

    if task.gpu:
        # A kernel that only probes the GPU takes far less than a model's weights.
        used = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
        task.record(gpu_mib=used >> 20)
        task.require(used > 1 << 20, "It ran on the CPU.")


def _training(task: Task) -> dict[str, Any] | None:
    """What the training recorded, if it got to its end."""
    facts = task.facts_of("train")
    return facts if "map50" in facts else None


def _weights(task: Task) -> Path:
    """The training's weights, or else random ones, so that its failure does not spread."""
    if _training(task):
        return task.path("train/best.pt")
    from aro_detector.families.detector import build_model
    from aro_detector.training.weights import Weights

    architecture, classes = _OPTIONS.architecture, open_dataset(task.data).summary.classes
    tensors = build_model(architecture, len(classes)).state_dict()
    file = task.path("untrained.pt")
    file.write_bytes(Weights(architecture, classes, task.sizes.imgsz, {"nms_iou": 0.6}, tensors).to_bytes())
    task.record(weights="untrained")
    return file
