"""Times our trainer and Ultralytics' on the same data, image size, batch and epochs. It needs no Ray.

    python benchmarks/training.py --data aquarium --imgsz 320 --epochs 50

Each row is a fresh process, or several at once. It validates every epoch, and pycocotools scores its last weights.
"""

import math
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import click
from contenders.job import Job
from contest import SCRATCH, Result, Row, body_option, fast_settings, first_to_reach, measure, pretrained_peer
from harness import hardware, print_table, write_yolo

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.errors import refuse_unknown
from aro_detector.config.settings import TrainOptions

DEFAULT_MODEL = TrainOptions().model


def rows(gpu: bool, cores: int) -> list[Row]:
    """The most telling first, since a time limit cuts from the end."""
    fast = fast_settings(cores)
    often = fast | {"nbs": 16}
    crowds = (4, 2, 8) if gpu else (cores,)
    ours, compiling = SCRATCH | {"compile": False}, SCRATCH | {"compile": True}

    def peer(name: str, options: dict[str, Any], model: str = "yolov5n", **more: Any) -> Row:
        return Row(f"peer {model} {name}", model, options, "peer", **more)

    def crowd(count: int, mps: bool = False) -> list[Row]:
        suffix = f"x{count}" + " mps" * mps
        return [
            peer(f"fast {suffix}", fast | {"workers": cores // count}, processes=count, mps=mps),
            Row(f"aro yolov5-n {suffix}", "yolov5-n", ours, processes=count, mps=mps),
        ]

    def packed(model: str, compiled: bool = False) -> list[Row]:
        name = f"aro {model}{' compiled' * compiled} packed"
        return [Row(name, model, SCRATCH | {"packed": 16, "compile": compiled})] * gpu

    return [
        Row("aro pretrained", DEFAULT_MODEL, {"compile": False}, pretrained=True),
        pretrained_peer(cores),
        Row(f"aro {DEFAULT_MODEL}", DEFAULT_MODEL, ours),
        peer("fast", fast),
        *packed(DEFAULT_MODEL),
        *crowd(crowds[0]),
        Row(f"aro {DEFAULT_MODEL} compiled", DEFAULT_MODEL, compiling),
        *packed(DEFAULT_MODEL, compiled=True),
        Row("aro wbi-yolosf-n", "wbi-yolosf-n", ours),
        peer("fast nbs=16", often),
        *packed("wbi-yolosf-n"),
        Row("aro yolov5-m", "yolov5-m", ours),
        peer("fast", fast, "yolov5m"),
        peer("defaults", {}),
        peer("fast compiled", fast | {"compile": True}),
        *(crowd(crowds[0], mps=True) if gpu else []),
        *(row for count in crowds[1:] for row in crowd(count)),
        Row("aro yolov5-m compiled", "yolov5-m", compiling),
        peer("fast compiled", fast | {"compile": True}, "yolov5m"),
        peer("defaults", {}, "yolov5m"),
        *(peer("fast nbs=16", often, model) for model in ("yolo11n", "yolo26n")),
    ]


def figures(result: Result, job: Job, images: int) -> dict[str, str]:
    first, row = result.outcomes[0], result.row
    floor = first.floor_seconds * math.ceil(images / job.batch) * job.epochs
    return {
        "Row": row.name + (f" x{len(first.lanes)}" if "packed" in row.options else ""),
        "Mode": first.mode if job.gpu else "",
        "Cold s": f"{first.cold.seconds:.1f}",
        "Warm s": f"{result.seconds:.1f}" if job.trials > 1 else "",
        "s/epoch": f"{result.epoch_seconds:.2f}",
        "Images/s": f"{result.trials_an_hour * images * job.epochs / 3600:.0f}",
        "Trials/h": f"{result.trials_an_hour:.1f}",
        "Floor s": f"{floor:.1f}" if floor else "",
        "Over floor": f"{result.seconds / floor:.2f}" if floor else "",
        "Host GiB": f"{result.host_bytes / 2**30:.1f}",
        "GPU GiB": f"{sum(each.gpu_bytes for each in result.outcomes) / 2**30:.1f}" if first.gpu_bytes else "",
        "mAP50": f"{result.scores['val'].map50:.3f}",
        "mAP50-95": f"{result.scores['val'].map50_95:.3f}",
    }


def _class_of(row: Row) -> str:
    return "pretrained" if row.pretrained else row.model[-1]


def compare(results: list[Result]) -> None:
    """Each of our rows against the best of the peer's rows of like size and start."""
    for ours in (each for each in results if not each.row.peer):
        peers = [each for each in results if each.row.peer and _class_of(each.row) == _class_of(ours.row)]
        alone = [each for each in peers if not each.row.packed]
        if ours.row.packed and peers:
            gain = ours.trials_an_hour / max(each.trials_an_hour for each in peers)
            click.echo(f"{ours.row.name}: {gain:.2f}x the trials an hour")
        elif alone:
            best, first = max(alone, key=lambda each: each.scores["val"].map50_95), ours.outcomes[0]
            reached = first_to_reach(first.curve, best.scores["val"])
            share = reached and (reached.seconds - first.began.seconds) / best.seconds
            click.echo(
                f"{ours.row.name}: {min(each.seconds for each in alone) / ours.seconds:.2f}x a trial, "
                f"{min(each.epoch_seconds for each in alone) / ours.epoch_seconds:.2f}x an epoch; "
                + (f"in {share:.2f} of the time it" if reached else "it never")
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
@body_option
def main(
    data: str,
    imgsz: int,
    batch: int,
    epochs: int,
    trials: int,
    chosen: tuple[str],
    seconds: float,
    body: str | None,
) -> None:
    deadline = time.monotonic() + seconds
    dataset, machine = open_dataset(data), hardware()
    known = {row.name: row for row in rows(machine.gpu, machine.cores)}
    refuse_unknown(chosen, known, "row")
    results = []
    click.echo(f"{machine.description}; {imgsz} px, batch {batch}, {epochs} epochs\n")
    with tempfile.TemporaryDirectory() as scratch:
        data_yaml = write_yolo(dataset, Path(scratch, "data"))
        job = Job(data_yaml, imgsz, batch, epochs, trials, machine.cores, machine.gpu, body=body)
        for row in (known[name] for name in chosen or known):
            try:
                results.append(measure(row, job, deadline - time.monotonic(), Path(scratch)))
                click.echo(figures(results[-1], job, dataset.summary.splits["train"].images), err=True)
            except (OSError, subprocess.SubprocessError) as error:
                click.echo(f"Not run: {row.name}: {error}")
    print_table([figures(each, job, dataset.summary.splits["train"].images) for each in results])
    compare(results)


if __name__ == "__main__":
    main()
