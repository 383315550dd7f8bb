"""Times our trainer and Ultralytics' on the same data, image size, batch and epochs. It needs no Ray.

    python benchmarks/training.py --data aquarium --imgsz 320 --epochs 50

Each row is a fresh process, or several at once. It validates every epoch, and pycocotools scores its last weights.
"""

import importlib.util
import math
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import click
import msgspec
import numpy as np
from contenders.job import Job, Outcome
from harness import coco_map, hardware, print_table, private_mps, run_watched, write_yolo

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.errors import refuse_unknown
from aro_datasets.storage.cache import cache_folder
from aro_detector.config.settings import TrainOptions

DEFAULT_MODEL = TrainOptions().model


class Row(NamedTuple):
    name: str
    model: str
    options: dict[str, Any]
    peer: bool = False
    processes: int = 1
    mps: bool = False

    @property
    def packed(self) -> bool:
        return self.processes > 1 or "packed" in self.options


class Result(NamedTuple):
    row: Row
    outcomes: list[Outcome]
    host_bytes: int
    map50: float
    map50_95: float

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
    return float(statistics.median(np.diff([0, *(point.seconds for point in outcome.curve)])))


def rows(gpu: bool, cores: int) -> list[Row]:
    """The most telling first, since a time limit cuts from the end."""
    fast = {"cache": "ram", "channels_last": True, "deterministic": False, "workers": cores}
    often = fast | {"nbs": 16}
    crowds = (4, 2, 8) if gpu else (cores,)
    ours = {"compile": False}

    def peer(name: str, options: dict[str, Any], model: str = "yolov5n", **more: Any) -> Row:
        return Row(f"peer {model} {name}", model, options, peer=True, **more)

    def crowd(count: int, mps: bool = False) -> list[Row]:
        suffix = f"x{count}" + " mps" * mps
        return [
            peer(f"fast {suffix}", fast | {"workers": cores // count}, processes=count, mps=mps),
            Row(f"aro yolov5-n {suffix}", "yolov5-n", ours, processes=count, mps=mps),
        ]

    def packed(model: str, compiled: bool = False) -> list[Row]:
        name = f"aro {model}{' compiled' * compiled} packed"
        return [Row(name, model, {"packed": 16, "compile": compiled})] * gpu

    return [
        Row(f"aro {DEFAULT_MODEL}", DEFAULT_MODEL, ours),
        peer("fast", fast),
        *packed(DEFAULT_MODEL),
        *crowd(crowds[0]),
        Row(f"aro {DEFAULT_MODEL} compiled", DEFAULT_MODEL, {"compile": True}),
        *packed(DEFAULT_MODEL, compiled=True),
        Row("aro yolov5-n", "yolov5-n", ours),
        peer("fast nbs=16", often),
        *packed("yolov5-n"),
        Row("aro yolov5-m", "yolov5-m", ours),
        peer("fast", fast, "yolov5m"),
        peer("defaults", {}),
        Row("aro yolov5-n compiled", "yolov5-n", {"compile": True}),
        peer("fast compiled", fast | {"compile": True}),
        *packed("yolov5-n", compiled=True),
        *(crowd(crowds[0], mps=True) if gpu else []),
        *(row for count in crowds[1:] for row in crowd(count)),
        Row("aro yolov5-m compiled", "yolov5-m", {"compile": True}),
        peer("fast compiled", fast | {"compile": True}, "yolov5m"),
        peer("defaults", {}, "yolov5m"),
        *(peer("fast nbs=16", often, model) for model in ("yolo11n", "yolo26n")),
    ]


def measure(row: Row, job: Job, seconds: float, scratch: Path, quiet: bool = True) -> Result:
    module = "contenders.peer" if row.peer else "contenders.ours"
    folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(row.processes)]
    threads = max(1, job.threads // row.processes)
    commands = []
    for folder in folders:
        own = msgspec.structs.replace(
            job, model=row.model, options=row.options, threads=threads, folder=str(folder), launched=time.time()
        )
        commands.append([sys.executable, "-m", module, msgspec.json.encode(own).decode()])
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
    return Result(row, outcomes, host_bytes, *coco_map(open_dataset(job.data), outcomes[0].detections))


def figures(result: Result, job: Job, images: int) -> dict[str, str]:
    first, row = result.outcomes[0], result.row
    floor = first.floor_seconds * math.ceil(images / job.batch) * job.epochs
    return {
        "Row": row.name + (f" x{len(first.lanes)}" if "packed" in row.options else ""),
        "Mode": first.mode if job.gpu else "",
        "Cold s": f"{first.cold_seconds:.1f}",
        "Warm s": f"{result.seconds:.1f}" if job.trials > 1 else "",
        "s/epoch": f"{result.epoch_seconds:.2f}",
        "Images/s": f"{result.trials_an_hour * images * job.epochs / 3600:.0f}",
        "Trials/h": f"{result.trials_an_hour:.1f}",
        "Floor s": f"{floor:.1f}" if floor else "",
        "Over floor": f"{result.seconds / floor:.2f}" if floor else "",
        "Host GiB": f"{result.host_bytes / 2**30:.1f}",
        "GPU GiB": f"{sum(each.gpu_bytes for each in result.outcomes) / 2**30:.1f}" if first.gpu_bytes else "",
        "mAP50": f"{result.map50:.3f}",
        "mAP50-95": f"{result.map50_95:.3f}",
    }


def compare(results: list[Result]) -> None:
    """Each of our rows against the best of the peer's rows of like size."""
    for ours in (each for each in results if not each.row.peer):
        peers = [each for each in results if each.row.peer and each.row.model[-1] == ours.row.model[-1]]
        alone = [each for each in peers if not each.row.packed]
        if ours.row.packed and peers:
            gain = ours.trials_an_hour / max(each.trials_an_hour for each in peers)
            click.echo(f"{ours.row.name}: {gain:.2f}x the trials an hour")
        elif alone:
            best = max(alone, key=lambda each: each.map50_95)
            curve = ours.outcomes[0].curve
            reached = [
                each.seconds for each in curve if each.map50 >= best.map50 and each.map50_95 >= best.map50_95
            ]
            click.echo(
                f"{ours.row.name}: {min(each.seconds for each in alone) / ours.seconds:.2f}x a trial, "
                f"{min(each.epoch_seconds for each in alone) / ours.epoch_seconds:.2f}x an epoch; "
                + (f"in {reached[0] / best.seconds:.2f} of the time it" if reached else "it never")
                + f" reaches the final mAP of {best.row.name}"
            )


@click.command(help=__doc__)
@click.option("--data", required=True)
@click.option("--imgsz", default=640)
@click.option("--batch", default=16)
@click.option("--epochs", default=100)
@click.option("--trials", default=2, help="In each process. The first is cold, and the last is warm.")
@click.option("--row", "chosen", multiple=True, help="Run only the rows of these names.")
@click.option("--seconds", default=math.inf, help="A time limit. Rows that do not fit are listed as not run.")
def main(data: str, imgsz: int, batch: int, epochs: int, trials: int, chosen: tuple[str], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    dataset, machine = open_dataset(data), hardware()
    known = {row.name: row for row in rows(machine.gpu, machine.cores)}
    refuse_unknown(chosen, known, "row")
    results = []
    click.echo(f"{machine.description}; {imgsz} px, batch {batch}, {epochs} epochs\n")
    with tempfile.TemporaryDirectory() as scratch:
        data_yaml = write_yolo(dataset, Path(scratch, "data"))
        job = Job(data_yaml, imgsz, batch, epochs, trials, machine.cores, machine.gpu)
        for row in (known[name] for name in chosen or known):
            try:
                if row.peer and not importlib.util.find_spec("ultralytics"):
                    raise FileNotFoundError("Ultralytics is not installed")
                results.append(measure(row, job, deadline - time.monotonic(), Path(scratch)))
                click.echo(figures(results[-1], job, dataset.summary.splits["train"].images), err=True)
            except (OSError, subprocess.SubprocessError) as error:
                click.echo(f"Not run: {row.name}: {error}")
    print_table([figures(each, job, dataset.summary.splits["train"].images) for each in results])
    compare(results)


if __name__ == "__main__":
    main()
