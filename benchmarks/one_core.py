"""The main job on one core: what an epoch of a search costs beside an epoch of `aro train --threads 1`.

Run it as: taskset -c 1 python benchmarks/one_core.py --data DATASET
"""

import argparse
import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq

from aro_datasets.host.machine import cores

ARO = [sys.executable, "-m", "aro_cluster"]


def aro(*arguments, interrupt_at=None):
    """Runs a command, and returns the moments at which it reported an epoch."""
    print("$ aro", *arguments, flush=True)
    moments, expected = [], 0
    with subprocess.Popen([*ARO, *map(str, arguments)], stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            print(line, end="", flush=True)
            if line.startswith("Epoch "):
                moments.append(time.monotonic())
            if interrupt_at and line.startswith(interrupt_at) and not expected:
                process.send_signal(signal.SIGTERM)
                expected = 130
    if process.returncode != expected:
        sys.exit(f"It ended with status {process.returncode}.")
    return moments


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--imgsz", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--budget", type=int, default=3)
    given = parser.parse_args()
    if cores() != 1:
        sys.exit("Pin it to one core, with taskset.")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ARO_CACHE_DIR"] = f"{scratch}/cache"
        shards, run, hyp, final, plain = (Path(scratch, name) for name in ("shards", "run", "hyp.yaml", "a", "b"))
        sizes = "--data", shards, "--backbone", "none", "--imgsz", given.imgsz, "--epochs", given.epochs
        aro("data", "shard", given.data, shards)
        aro("search", *sizes, "--out", run, "--budget", given.budget, interrupt_at="Trial 0 ")
        aro("resume", run)
        moments = aro("train", *sizes, "--out", plain, "--threads", 1)
        aro("export", run, "-o", hyp)
        aro("train", "--data", shards, "--hyp", hyp, "--out", final)
        aro("eval", final / "last.pt", "--data", shards)
        # A first epoch includes the warm-up. Trial 0 has the settings of the plain training.
        epochs = [row for row in pq.read_table(run / "epochs.parquet").to_pylist() if row["epoch"] > 1]
    alone = statistics.mean(later - earlier for earlier, later in itertools.pairwise(moments))
    print(f"An epoch of aro train --threads 1: {alone:.2f} s")
    for name, rows in {"the defaults": [row for row in epochs if not row["trial"]], "all trials": epochs}.items():
        seconds = statistics.mean(row["seconds"] for row in rows)
        print(f"An epoch of the search, {name}: {seconds:.2f} s, {seconds / alone:.2f} times as long")


if __name__ == "__main__":
    main()
