"""How busy one driver keeps its slots, with trials that sleep for about 30 s in 10 epochs.

Beyond --most-workers, fewer workers sleep that much faster, which gives the driver the same rate of events. The
time that a trial loses is then set against 30 s.

python benchmarks/slots.py --slots 8 --slots 64 --slots 256
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import click
import numpy as np

_TRIAL_SECONDS, _EPOCHS, _DIMENSIONS = 30, 10, 25


def train(values: dict, trial: object) -> object:
    pace = values["seconds"] / _EPOCHS * np.random.default_rng(trial.seed).uniform(0.8, 1.2)
    score = -np.mean([(values[f"x{axis}"] - 0.3) ** 2 for axis in range(_DIMENSIONS)])
    for epoch in range(1, trial.epochs + 1):
        began = time.time()
        time.sleep(pace)
        with Path(values["log"]).open("a") as log:
            log.write(f"{os.getpid()} {began} {time.time()} {trial.number}\n")
        yield score - 1 / epoch


def read_epochs(log: Path) -> np.ndarray:
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return np.array([line.split() for line in lines], float).reshape(-1, 4)


def measure(slots: int, workers: int, seconds: float, out: str | None, options: list[str]) -> dict[str, object]:
    """Runs a search and measures it, from one trial's length after every worker has begun."""
    import psutil

    speed = slots / workers
    with tempfile.TemporaryDirectory() as folder:
        log, spec = Path(folder, "log"), Path(folder, "spec.yaml")
        space = {f"x{axis}": {"low": 0.0, "high": 1.0} for axis in range(_DIMENSIONS)}
        spec.write_text(json.dumps({"space": space | {"log": str(log), "seconds": _TRIAL_SECONDS / speed}}))
        command = [sys.executable, "-m", "aro_cluster", "search", spec, "--trainer", "slots:train", *options]
        command += ["--out", f"{out or folder}/{time.time_ns()}", "--epochs", _EPOCHS, "--slots", workers]
        environment = os.environ | {"RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": workers, "GPU": 0})}
        driver = psutil.Popen(
            [*map(str, command), "--budget", "100000", "--plateau", "0"],
            cwd=Path(__file__).parent,
            env=environment | {"RAY_enable_worker_prestart": "0", "RAY_worker_niceness": "0"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            while len(set(read_epochs(log)[:, 0])) < workers:
                if driver.poll() is not None:
                    raise click.ClickException("The search ended early.")
                time.sleep(1)
            time.sleep(_TRIAL_SECONDS / speed)
            began, _ = time.time(), driver.cpu_percent()
            time.sleep(seconds)
            ended, load = time.time(), driver.cpu_percent()
            time.sleep(2 * _TRIAL_SECONDS / speed / _EPOCHS)
        finally:
            driver.terminate()
            driver.wait()
        epochs = read_epochs(log)
    busy = np.diff(epochs[:, 1:3].clip(began, ended)).sum()
    idle = workers * (ended - began) - busy
    starts = defaultdict(list)
    for _, start, _, trial in epochs:
        starts[trial].append(start)
    return {
        "Slots": slots,
        "Workers": workers,
        "Trials a second": f"{sum(began <= min(each) < ended for each in starts.values()) / seconds:.1f}",
        "Driver CPU": f"{load:.0f}%",
        "Workers busy": f"{busy / (busy + idle):.1%}",
        "Busy at 30 s": f"{speed * busy / (speed * busy + idle):.1%}",
    }


@click.command(help=__doc__)
@click.option("--slots", "counts", multiple=True, type=int, default=(8, 64, 256))
@click.option("--most-workers", default=64, help="Each takes about 150 MB.")
@click.option("--seconds", default=60.0)
@click.option("--out", help="An s3:// prefix for the runs, in place of a temporary folder.")
@click.option("--early-stop/--no-early-stop", default=True)
def main(counts: tuple[int, ...], most_workers: int, seconds: float, out: str | None, early_stop: bool) -> None:
    from harness import print_table

    options = [] if early_stop else ["--no-early-stop"]
    print_table([measure(slots, min(slots, most_workers), seconds, out, options) for slots in counts])


if __name__ == "__main__":
    main()
