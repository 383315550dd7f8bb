"""Accuracy and training time of each start, beside the pretrained peer. Repeating a command resumes it.

\b
    python benchmarks/starts.py train --data aquarium --imgsz 320 --row default --row peer --peer-body FILE
    python benchmarks/starts.py train --data aquarium --row 'slow={freeze: false, hyperparameters: {lr: 0.001}}'
    python benchmarks/starts.py table
"""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import msgspec
from contenders.job import Job, Point
from contest import Row, Scores, body_option, first_to_reach, measure, pretrained_peer
from harness import hardware, print_table, write_yolo
from start_rows import PEER, RESULTS, append_line, read_lines, row_option, settings_by_row

from aro_datasets.dataset.shards import open_dataset

_PEER_BATCH = 16


class Conditions(msgspec.Struct, frozen=True, order=True):
    """What the rows of one table have in common."""

    data: str
    fingerprint: str
    imgsz: int
    epochs: int
    threads: int
    machine: str


class Training(msgspec.Struct, frozen=True):
    """One line of the results. Both clocks run from the launch of the process."""

    row: str
    settings: dict[str, Any]
    conditions: Conditions
    scores: dict[str, Scores]
    seconds: float
    cpu_seconds: float
    details: dict[str, Any]
    curve: list[Point]


def _row(name: str, settings: dict[str, Any], threads: int) -> Row:
    if name == PEER:
        peer = pretrained_peer(threads)
        return peer._replace(options=peer.options | settings)
    return Row(name, "", settings, "aro_train")


def _rounded(point: Point) -> Point:
    return Point(*map(round, msgspec.structs.astuple(point), (2, 2, 5, 5)))


def _figures(training: Training, peer: Training | None) -> dict[str, str]:
    figures = {"Row": training.row}
    for split in ("val", "test"):
        scores = training.scores.get(split)
        figures[f"{split} mAP50"] = f"{scores.map50:.3f}" if scores else ""
        figures[f"{split} mAP50-95"] = f"{scores.map50_95:.3f}" if scores else ""
    shares = ["", ""]
    if peer and training is not peer:
        shares = ["never", "never"]
        if at := first_to_reach(training.curve, peer.scores["val"]):
            pairs = (at.seconds, peer.seconds), (at.cpu_seconds, peer.cpu_seconds)
            shares = [f"{ours:.0f} ({ours / theirs:.2f}x)" for ours, theirs in pairs]
    return figures | {
        "s": f"{training.seconds:.0f}",
        "CPU s": f"{training.cpu_seconds:.0f}",
        "s to the peer's score": shares[0],
        "CPU s to it": shares[1],
    }


def print_trainings(trainings: Sequence[Training]) -> None:
    """Prints a table for each set of conditions, with the latest line of each row."""
    for each in sorted({training.conditions for training in trainings}):
        rows = {training.row: training for training in trainings if training.conditions == each}
        click.echo(f"{each.data}, {each.imgsz} px, {each.epochs} epochs, {each.threads} threads; {each.machine}\n")
        print_table([_figures(training, rows.get(PEER)) for training in rows.values()])


results_option = click.option("--results", default=RESULTS / "starts.jsonl", type=click.Path(path_type=Path))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--data", required=True)
@click.option("--imgsz", default=320)
@click.option("--epochs", default=50)
@click.option("--threads", type=int, help="By default, one for each core.")
@click.option("--again", is_flag=True, help="Train rows that have a line too, as after a change of the code.")
@row_option
@body_option
@results_option
def train(
    data: str,
    imgsz: int,
    epochs: int,
    threads: int | None,
    again: bool,
    rows: Sequence[str],
    body: str | None,
    results: Path,
) -> None:
    """Trains each row that has no line yet, in a fresh process."""
    dataset, machine, chosen = open_dataset(data), hardware(), settings_by_row(rows)
    summary, threads = dataset.summary, threads or machine.cores
    conditions = Conditions(Path(data).name, summary.fingerprint[:16], imgsz, epochs, threads, machine.description)
    splits = tuple(name for name in ("val", "test") if name in summary.splits and summary.splits[name].boxes)

    def recorded() -> list[Training]:
        return [each for each in read_lines(results, Training) if each.conditions == conditions]

    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        copy = write_yolo(dataset, Path(scratch, "data"), scored=splits)  # Both sides read these very files.
        job = Job(copy, imgsz, _PEER_BATCH, epochs, 1, threads, machine.gpu, splits=splits, body=body)
        for name, settings in chosen.items():
            if not again and {each.row: each.settings for each in recorded()}.get(name) == settings:
                continue
            try:
                result = measure(_row(name, settings, threads), job, math.inf, Path(scratch))
            except OSError as error:
                click.echo(f"Not run: {name}: {error}")
                failed.append(name)
                continue
            (outcome,) = result.outcomes
            end, curve = _rounded(outcome.cold), list(map(_rounded, outcome.curve))
            figures = result.scores, end.seconds, end.cpu_seconds, outcome.details, curve
            append_line(results, Training(name, settings, conditions, *figures))
    print_trainings(recorded())
    if failed:
        raise click.ClickException(f"These rows failed: {', '.join(failed)}.")


@main.command()
@results_option
def table(results: Path) -> None:
    """Prints all that is recorded."""
    print_trainings(read_lines(results, Training))


if __name__ == "__main__":
    main()
