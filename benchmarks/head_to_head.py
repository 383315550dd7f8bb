"""Real searches at equal wall time, scored on the test split. An arm that has a line is not run again.

\b
    python benchmarks/head_to_head.py run --data aquarium --threads 1 --arm aro --arm optuna --arm none
    python benchmarks/head_to_head.py run --data aquarium --threads 1 --arm ultralytics --peer-body FILE
    python benchmarks/head_to_head.py table

\b
aro          `aro search --time`, whose best.pt is trained within the time.
optuna       GPSampler with pruning over our trainer. It begins with each network's defaults.
ultralytics  `model.tune()` of yolov5n with nbs=16, from its own first values.
             Only the backbone and neck are pretrained, which understates a real yolo26n.pt.
none         One `aro train` of the default network.

The last three are sized by a short timing, outside the clock: the largest image size from 128 to 640 px at which
16 epochs fit, and then as many epochs as fit. A tuner's training gets a fifth of the time, and that of `none` all.
A tuner is cut off at the time, and its winner is trained again on a fresh seed, also outside the clock.
"""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import click
import msgspec
from arms import ours, peer
from arms.task import Task
from contenders.job import Job
from contest import Scores, body_option
from filelock import FileLock, Timeout
from harness import hardware, print_table, write_yolo
from start_rows import RESULTS, append_line, read_lines

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.host.machine import cores

PEER = "ultralytics"
ARMS = {"aro": ours.aro, "optuna": ours.optuna, PEER: peer.ultralytics, "none": ours.none}
_SPLITS = ("val", "test")
_PEER_BATCH = 16


class Line(msgspec.Struct, frozen=True):
    """One arm on one dataset."""

    data: str
    arm: str
    minutes: float
    threads: int
    scores: dict[str, Scores]
    seconds: float
    """On the clock."""
    fingerprint: str = ""
    machine: str = ""
    details: dict[str, Any] = {}


@contextmanager
def pinned(count: int) -> Iterator[None]:
    """Keeps this process and its children on cores that no other arm has, and waits until there are enough."""
    allowed = os.sched_getaffinity(0)
    while True:
        with ExitStack() as locks:
            mine = []
            for core in sorted(allowed):
                with suppress(Timeout):
                    if len(mine) < count:
                        lock = FileLock(Path(tempfile.gettempdir(), f"aro-head-to-head-{os.getuid()}-{core}.lock"))
                        locks.enter_context(lock.acquire(blocking=False))
                        mine.append(core)
            if len(mine) == count:
                locks.callback(os.sched_setaffinity, 0, allowed)
                os.sched_setaffinity(0, mine)
                yield
                return
        time.sleep(1)


def print_lines(lines: Sequence[Line]) -> None:
    """Prints a table for each time and number of cores."""
    for minutes, threads in sorted({(each.minutes, each.threads) for each in lines}):
        alike = [each for each in lines if (each.minutes, each.threads) == (minutes, threads)]
        machines = "; ".join(sorted({each.machine for each in alike}))
        click.echo(f"Test mAP50-95 and wall time, for {minutes:g} minutes on {threads} cores of: {machines}\n")
        scores = {(each.data, each.arm): each.scores["test"].map50_95 for each in alike}
        rows = {each.data: {"Dataset": each.data} | dict.fromkeys(ARMS, "") for each in alike}
        for each in alike:
            rows[each.data][each.arm] = f"{scores[each.data, each.arm]:.3f} in {each.seconds / 60:.1f} min"
        means = {"Dataset": f"Mean, as a ratio to {PEER}'s"}
        for arm in ARMS:  # A mean of ratios would be all that of a dataset on which the peer scores near zero.
            shared = [data for data in rows if (data, arm) in scores and (data, PEER) in scores]
            own, theirs = (sum(scores[data, each] for data in shared) for each in (arm, PEER))
            means[arm] = f"{own / theirs:.2f} over {len(shared)}" if theirs else ""
        print_table([*rows.values(), means])


results_option = click.option("--results", default=RESULTS / "head_to_head.jsonl", type=click.Path(path_type=Path))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--data", required=True)
@click.option("--arm", "arms", multiple=True, default=list(ARMS), type=click.Choice(ARMS), help="Repeatable.")
@click.option("--minutes", default=20.0, type=click.FloatRange(0, min_open=True))
@click.option(
    "--threads", default=cores(), type=click.IntRange(1, cores()), help="The cores that an arm is kept to."
)
@click.option(
    "--keep", type=click.Path(path_type=Path, resolve_path=True), help="A folder for what the arms write."
)
@body_option
@results_option
def run(
    data: str,
    arms: Sequence[str],
    minutes: float,
    threads: int,
    keep: Path | None,
    body: str | None,
    results: Path,
) -> None:
    """Runs each arm that has no line yet. One that is interrupted starts again."""
    dataset, name, machine = open_dataset(data), Path(data).resolve().name, hardware()
    if not all(each in dataset.summary.splits and dataset.summary.splits[each].boxes for each in _SPLITS):
        raise click.UsageError("The dataset needs labelled validation and test splits.")

    def is_recorded(arm: str) -> bool:
        lines = read_lines(results, Line)
        return (name, arm, minutes, threads) in [
            (each.data, each.arm, each.minutes, each.threads) for each in lines
        ]

    if PEER in arms and not (body or is_recorded(PEER)):
        raise click.UsageError(f"The arm {PEER} needs --peer-body.")
    failed = []
    for arm in arms:
        if is_recorded(arm):
            continue
        with pinned(threads), tempfile.TemporaryDirectory() as scratch:
            if keep:
                keep.mkdir(parents=True, exist_ok=True)
            folder = tempfile.mkdtemp(prefix=f"{name}-{arm}-", dir=keep or scratch)
            copy = write_yolo(dataset, Path(scratch, "data"), scored=_SPLITS)  # Every arm reads the same files.
            job = Job(
                copy,
                0,
                _PEER_BATCH,
                0,
                1,
                threads,
                machine.gpu,
                splits=_SPLITS,
                body=body,
                folder=folder,
                weights="best.pt",
            )
            try:
                scores, seconds, details = ARMS[arm](Task(job, 60 * minutes))
            except OSError as error:
                click.echo(f"Not run: {arm}: {error}")
                failed.append(arm)
                continue
        origin = dataset.summary.fingerprint[:16], machine.description
        append_line(results, Line(name, arm, minutes, threads, scores, round(seconds, 1), *origin, details))
    print_lines(read_lines(results, Line))
    if failed:
        raise click.ClickException(f"These arms failed: {', '.join(failed)}.")


@main.command()
@results_option
def table(results: Path) -> None:
    """Prints all that is recorded."""
    print_lines(read_lines(results, Line))


if __name__ == "__main__":
    main()
