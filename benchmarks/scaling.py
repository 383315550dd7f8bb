"""What a long search and a large dataset cost, through the commands that users run.

python benchmarks/scaling.py --data aquarium
"""

import itertools
import statistics
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import click
import psutil
from harness import hardware, print_table, run_watched, write_yolo

from aro_cluster.run.replay import Run
from aro_datasets.dataset.shards import open_dataset
from aro_datasets.synthetic import generate

ARO = [sys.executable, "-m", "aro_cluster"]


def soak(scratch: Path, model: str, trials: int) -> None:
    """Short trials in one worker, so that what lies between them, and what they leave behind, stands out."""
    generate(scratch / "scenes", train=32, val=8, size=128)
    memory: dict[int, int] = {}
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            with suppress(psutil.Error, OSError):
                records = len(list((scratch / "run/journal").iterdir()))
                memory[records // 2] = max(each.memory_info().rss for each in psutil.Process().children(True))

    threading.Thread(target=watch, daemon=True).start()
    options = f"--model {model} --backbone none --imgsz 128 --epochs 1 --slots 1 --budget {trials}".split()
    command = [*ARO, "search", "--data", scratch / "scenes", "--out", scratch / "run", *options]
    run_watched([command], {"ARO_CACHE_DIR": str(scratch / "cache")})
    done.set()
    ended = Run.open(str(scratch / "run")).ended.values()
    gaps = [later.time - later.seconds - earlier.time for earlier, later in itertools.pairwise(ended)]
    early, late = (
        statistics.median(size for trial, size in memory.items() if low <= trial / trials < low + 0.1) / 2**20
        for low in (0.1, 0.9)
    )
    click.echo(f"Between trials: median {statistics.median(gaps):.2f} s, longest {max(gaps):.2f} s")
    click.echo(
        f"Worker memory: {early:.0f} MiB in the second tenth of {trials} trials, {late:.0f} MiB in the last\n"
    )


def growth(scratch: Path, data: str, model: str, imgsz: int) -> None:
    rows = []
    for copies in (1, 10):
        source = write_yolo(open_dataset(data), scratch / f"data{copies}", copies)
        for limit in ("", "0"):
            place = Path(tempfile.mkdtemp(dir=scratch))
            options = f"--model {model} --backbone none --imgsz {imgsz} --epochs 1".split()
            command = [*ARO, "train", "--data", source, "--out", place / "out", *options]
            seconds, peak = run_watched(
                [command], {"ARO_CACHE_DIR": str(place / "cache"), "ARO_IMAGE_MEMORY": limit}
            )
            row = {"Copies": copies, "ARO_IMAGE_MEMORY": limit or "default"}
            rows.append(row | {"Seconds": f"{seconds:.1f}", "Host GiB": f"{peak / 2**30:.2f}"})
    print_table(rows)


@click.command(help=__doc__)
@click.option("--data", required=True)
@click.option("--model", default="yolov5-n")
@click.option("--imgsz", default=320)
@click.option("--trials", default=200)
def main(data: str, model: str, imgsz: int, trials: int) -> None:
    click.echo(f"{hardware().description}\n")
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), model, trials)
        growth(Path(scratch), data, model, imgsz)


if __name__ == "__main__":
    main()
