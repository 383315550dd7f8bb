"""Runs one contender in fresh processes, and scores its last weights with pycocotools."""

import importlib.util
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, NamedTuple

import click
import msgspec
import numpy as np
from contenders.job import Job, Outcome, Point
from harness import coco_map, private_mps, run_watched

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.storage.cache import cache_folder

SCRATCH = {"backbone": "none"}

body_option = click.option(
    "--peer-body",
    "body",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    help="A safetensors file of YOLOv5n's backbone and neck, for the pretrained peer.",
)


class Scores(msgspec.Struct, frozen=True):
    map50: float
    map50_95: float


class Row(NamedTuple):
    name: str
    model: str
    options: dict[str, Any]
    program: Literal["ours", "aro_train", "peer"] = "ours"
    """The module of `contenders` that runs it."""
    pretrained: bool = False
    processes: int = 1
    mps: bool = False

    @property
    def peer(self) -> bool:
        return self.program == "peer"

    @property
    def packed(self) -> bool:
        return self.processes > 1 or "packed" in self.options


class Result(NamedTuple):
    row: Row
    outcomes: list[Outcome]
    host_bytes: int
    scores: dict[str, Scores]
    """By split."""

    @property
    def seconds(self) -> float:
        """Of the last trial, which is warm unless it is the only one."""
        return self.outcomes[0].lanes[0][-1]

    @property
    def epoch_seconds(self) -> float:
        return _epoch_seconds(self.outcomes[0])

    @property
    def epochs_an_hour(self) -> float:
        """Without what a trial spends before its first epoch and after its last."""
        return sum(3600 * len(outcome.lanes) / _epoch_seconds(outcome) for outcome in self.outcomes)

    @property
    def trials_an_hour(self) -> float:
        return sum(3600 / lane[-1] for outcome in self.outcomes for lane in outcome.lanes)


def _epoch_seconds(outcome: Outcome) -> float:
    return float(statistics.median(np.diff([point.seconds for point in (outcome.began, *outcome.curve)])))


def fast_settings(cores: int) -> dict[str, Any]:
    """Those with which the peer is fastest."""
    return {"cache": "ram", "channels_last": True, "deterministic": False, "workers": cores}


def pretrained_peer(cores: int) -> Row:
    return Row("peer yolov5n pretrained", "yolov5n", fast_settings(cores) | {"nbs": 16}, "peer", pretrained=True)


def first_to_reach(curve: Sequence[Point], goal: Scores) -> Point | None:
    """The first epoch that has both of the scores."""
    return next((each for each in curve if each.map50 >= goal.map50 and each.map50_95 >= goal.map50_95), None)


def measure(row: Row, job: Job, seconds: float, scratch: Path, quiet: bool = True) -> Result:
    if row.peer and not importlib.util.find_spec("ultralytics"):
        raise FileNotFoundError("Ultralytics is not installed")
    if row.peer and row.pretrained and not job.body:
        raise FileNotFoundError("It needs --peer-body")
    job = msgspec.structs.replace(job, model=row.model, options=row.options, pretrained=row.pretrained)
    folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(row.processes)]
    threads = max(1, job.threads // row.processes)
    commands = []
    for folder in folders:
        own = msgspec.structs.replace(job, threads=threads, folder=str(folder), launched=time.time())
        commands.append([sys.executable, "-m", f"contenders.{row.program}", msgspec.json.encode(own).decode()])
    # Of the node cache, a row gets only the self-check's answers. Its first trial pays for decoding and compiling.
    (checks := cache_folder() / "checks").mkdir(parents=True, exist_ok=True)
    (folders[0] / "cache").mkdir()
    (folders[0] / "cache" / checks.name).symlink_to(checks)
    with ExitStack() as stack:
        environment = {
            "ARO_CACHE_DIR": str(folders[0] / "cache"),
            "TORCHINDUCTOR_CACHE_DIR": str(folders[0] / "code"),
        }
        environment |= stack.enter_context(private_mps(folders[0])) if row.mps else {}
        host_bytes = run_watched(commands, environment, seconds, quiet).peak_bytes
    outcomes = [Outcome.read(folder) for folder in folders]
    for folder in folders:
        shutil.rmtree(folder)
    if job.gpu and not all(outcome.gpu_bytes for outcome in outcomes):
        raise ChildProcessError("It trained on the CPU.")
    return Result(row, outcomes, host_bytes, scores_of(job.data, outcomes[0].detections))


def scores_of(data: str, detections: dict[str, list[list[float]]]) -> dict[str, Scores]:
    dataset = open_dataset(data)
    return {split: Scores(*coco_map(dataset, found, split)) for split, found in detections.items()}
