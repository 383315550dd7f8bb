"""What the benchmarks share: watched processes, a dataset that any tool reads, one evaluator, and tables."""

import contextlib
import io
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import psutil
from processes import ProcessTree

from aro_datasets.dataset import yolo_folder
from aro_datasets.host import machine
from aro_datasets.schema import Dataset

_POLL_SECONDS = 0.02
_MEMORY_POLL_SECONDS = 0.5


class Machine(NamedTuple):
    description: str
    gpu: bool
    cores: int


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int
    """Of all the processes together, with shared pages counted once."""


def hardware() -> Machine:
    import torch

    from aro_detector.engine.runtime import best_device, device_name

    cores = machine.cores()
    description = f"{device_name(best_device())}, {cores} cores, torch {torch.__version__}"
    return Machine(description, torch.cuda.is_available(), cores)


def run_watched(
    commands: Sequence[Sequence[object]],
    environment: Mapping[str, str],
    seconds: float = np.inf,
    quiet: bool = True,
    poll: float = _MEMORY_POLL_SECONDS,
) -> Usage:
    """Run the commands at once. If `quiet`, their output shows only when one fails."""
    began, peak, next_poll = time.monotonic(), 0, 0.0
    if seconds <= 0:
        raise TimeoutError("out of time")
    with tempfile.TemporaryFile() as log, contextlib.ExitStack() as stack:
        output, trees = log if quiet else None, []
        options = {"env": os.environ | environment, "cwd": Path(__file__).parent}
        for command in commands:
            trees.append(ProcessTree(command, stdout=output, stderr=output, **options))
            stack.callback(trees[-1].kill)
        while None in (statuses := [tree.leader.poll() for tree in trees]) and not any(statuses):
            if (elapsed := time.monotonic() - began) > seconds:
                raise TimeoutError("out of time")
            if elapsed > next_poll:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, sum(each.memory_full_info().pss for tree in trees for each in tree.members()))
                next_poll = time.monotonic() - began + poll
            time.sleep(_POLL_SECONDS)
        if status := next(filter(None, statuses), 0):
            log.seek(0)
            raise ChildProcessError(f"exit status {status}\n{log.read()[-2000:].decode(errors='replace')}".strip())
        return Usage(time.monotonic() - began, peak)


@contextlib.contextmanager
def private_mps(folder: Path) -> Iterator[dict[str, str]]:
    """An MPS daemon that only processes with the yielded environment can reach."""
    environment = dict.fromkeys(["CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"], str(folder))
    subprocess.run(["nvidia-cuda-mps-control", "-d"], env=os.environ | environment, check=True)
    try:
        yield environment
    finally:
        subprocess.run(["nvidia-cuda-mps-control"], input=b"quit\n", env=os.environ | environment, check=True)


def write_yolo(dataset: Dataset, folder: Path, copies: int = 1, scored: Sequence[str] = ("val",)) -> str:
    """Writes the dataset as a YOLO folder, with the training split repeated. Returns the data.yaml."""
    data_yaml = yolo_folder.write_yolo(dataset, folder, ("train", *scored))
    for file in list(folder.glob("*/train/*")):
        for copy in range(1, copies):
            file.with_stem(f"{copy}{file.stem}").hardlink_to(file)
    return str(data_yaml)


def coco_map(dataset: Dataset, detections: Sequence[Sequence[float]], split: str = "val") -> tuple[float, float]:
    """mAP50 and mAP50-95 on a split. A row is image, left, top, width, height, score, label."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    if not len(detections):
        return 0.0, 0.0
    truths, boxes = [sample.annotation for sample in dataset.samples(split)], []
    for image, truth in enumerate(truths):
        for (left, top, right, bottom), label in zip(truth.boxes.tolist(), truth.labels.tolist(), strict=True):
            box = {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}
            boxes.append({"id": len(boxes) + 1, "image_id": image, "category_id": label, "iscrowd": 0, **box})
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(truths))],
        "categories": [{"id": label} for label in range(len(dataset.summary.classes))],
        "annotations": boxes,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(np.array(detections)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[1]), float(evaluation.stats[0])


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    """Prints the rows in Markdown, without the columns that are empty."""
    columns = [name for name in (rows[0] if rows else []) if any(row[name] != "" for row in rows)]
    for cells in [columns, ["---"] * len(columns), *([row[name] for name in columns] for row in rows)]:
        click.echo(f"| {' | '.join(map(str, cells))} |")
    click.echo()
