"""What the search itself costs in a long run: one suggestion, a report and a resume.

python benchmarks/long_run.py --trials 2000
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from harness import hardware, print_table

from aro_cluster.driver.creation import create_or_reopen
from aro_cluster.run.journal import FOLDER
from aro_cluster.run.records import Hardware, TrialEnded, TrialPassed, TrialStarted
from aro_cluster.run.replay import Run
from aro_cluster.search.search import Search
from aro_cluster.search.space import Parameter, Space
from aro_cluster.search.stopping import stop_epochs_for
from aro_cluster.trainers.specs import load_spec
from aro_datasets.dataset.shards import open_dataset
from aro_datasets.storage.store import open_store
from aro_datasets.synthetic import generate

_EPOCHS, _DIMENSIONS, _TIMED = 50, 30, 200


def score(position: tuple[float, ...], rng: np.random.Generator) -> float:
    return float(np.exp(-np.square(np.subtract(position, 0.3)).mean()) + rng.normal(0, 0.002))


def suggestion_seconds(trials: int) -> list[float]:
    """Times every suggestion. All trials pass their stop epochs, which gives the model the most to read."""
    space, stop_epochs = Space(Parameter(f"x{axis}") for axis in range(_DIMENSIONS)), stop_epochs_for(_EPOCHS)
    search = Search(space, budget=2 * trials, seed=0, epochs=_EPOCHS, stop_epochs=stop_epochs)
    rng, seconds = np.random.default_rng(0), []
    for trial in range(trials):
        began = time.perf_counter()
        candidate = search.ask()
        seconds.append(time.perf_counter() - began)
        search.start(candidate)
        for epoch in stop_epochs:
            search.observe(trial, epoch, score(candidate.position, rng))
        search.tell(trial, score(candidate.position, rng))
    return seconds


def write_run(folder: Path, trials: int) -> Run:
    generate(folder / "images", train=16, val=4, size=64)
    spec = load_spec(None, {"backbone": "none", "epochs": _EPOCHS, "imgsz": 64, "budget": 2 * trials})
    run = create_or_reopen(spec, open_dataset(str(folder / "images")), open_store(str(folder / "run")))[0]
    rng = np.random.default_rng(0)
    for trial in range(trials):
        run.record(TrialStarted(candidate := run.search.ask(), trial, time.time()))
        names = ("fitness", "map50", "map50_95", "loss", "seconds")
        curve = [dict.fromkeys(names, score(candidate.position, rng)) for _ in range(_EPOCHS)]
        for epoch in run.search.stop_epochs:
            run.record(TrialPassed(trial, epoch, curve[epoch - 1]["fitness"], time.time()))
        run.record(TrialEnded(trial, "complete", curve, time.time(), [Hardware("none", 1, "fp32")]))
    return run


def resume_seconds(journal: Path) -> float:
    """Times `aro resume` up to the start of a new trial. Before that come a driver's record and a plan."""
    started = journal / f"{len(list(journal.iterdir())) + 2:08d}.json"
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "aro_cluster", "resume", journal.parent], stderr=subprocess.DEVNULL
    ) as aro:
        while not started.exists():
            if aro.poll() is not None:
                raise click.ClickException("aro resume ended before it started a trial.")
            time.sleep(0.01)
        seconds = time.perf_counter() - began
        aro.terminate()
    return seconds


@click.command(help=__doc__)
@click.option("--trials", default=2000)
def main(trials: int) -> None:
    seconds = suggestion_seconds(trials)
    figures = {
        f"Suggestion, median of the last {_TIMED}": f"{1000 * np.median(seconds[-_TIMED:]):.0f} ms",
        "Suggestion, slowest after the openings": f"{1000 * max(seconds[10:]):.0f} ms",
        "Suggestions over 50 ms": sum(each > 0.05 for each in seconds),
    }
    with tempfile.TemporaryDirectory() as folder:
        location = write_run(Path(folder), trials).store.location
        for command in ("status", "report"):
            began = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "aro_cluster", command, location], check=True, capture_output=True
            )
            figures[f"aro {command}"] = f"{time.perf_counter() - began:.1f} s"
        figures["aro resume, to the next trial's start"] = f"{resume_seconds(Path(location, FOLDER)):.1f} s"
    click.echo(f"{hardware().description}\n")
    print_table([{f"At {trials} trials": name, "Result": figure} for name, figure in figures.items()])


if __name__ == "__main__":
    main()
