"""`aro data shard` on many images: its time, memory and use of the cores, and going on after an interruption.

python benchmarks/sharding.py --data aquarium --images 100000 --out s3://bucket/prefix
"""

import itertools
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
from harness import print_table, run_watched, write_yolo

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.storage.store import open_store


def write_many(data: str, folder: Path, count: int) -> None:
    """Writes a dataset of that many training images. They are hard links, so they come from the page cache."""
    write_yolo(open_dataset(data), folder)
    images = sorted(folder.glob("images/train/*"))
    for number, image in zip(range(len(images), count), itertools.cycle(images)):
        label = folder / "labels/train" / f"{image.stem}.txt"
        for file in (image, label):
            file.with_stem(f"{number:08d}").hardlink_to(file)


@click.command(help=__doc__)
@click.option("--data", required=True)
@click.option("--images", default=100_000)
@click.option("--out", help="A new s3:// prefix, in place of a temporary folder.")
def main(data: str, images: int, out: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_many(data, Path(folder, "source"), images)
        store = open_store(out or f"{folder}/shards")
        command = [sys.executable, "-m", "aro_cluster", "data", "shard", f"{folder}/source", store.location]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as first:
            while first.poll() is None and not store.names("shards"):
                time.sleep(0.1)
            first.terminate()
        before, cpu = len(store.names("shards")), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        usage = run_watched([command], {})
        cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu
        sharded = open_dataset(store.location)
        row = {
            "Images": sharded.summary.image_count,
            "Shards": sum(map(len, sharded.manifest.shards.values())),
            "Kept from the interruption": before,
            "Seconds": f"{usage.seconds:.0f}",
            "Cores used": f"{cpu / usage.seconds:.2f}",
            "Peak GiB": f"{usage.peak_bytes / 2**30:.2f}",
        }
    print_table([row])


if __name__ == "__main__":
    main()
