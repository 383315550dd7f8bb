"""Carved splits: how many validation frames have a neighbour in training, and what carving costs in time.

python benchmarks/splits.py leaks VIDEO...
python benchmarks/splits.py time --data aquarium --images 100000
"""

import hashlib
import itertools
import tempfile
import time
from pathlib import Path

import click
import cv2
import numpy as np
from harness import print_table

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.dataset.source import Source
from aro_datasets.dataset.thumbnails import thumbnail
from aro_datasets.images import decode, scaled
from aro_datasets.schema import Splitting

NAMINGS = {
    "by video and frame": lambda video, frame, number: f"tape{video}_{frame}",
    "one count": lambda video, frame, number: f"{number:06d}",
    "hashed": lambda video, frame, number: hashlib.sha256(f"{number}".encode()).hexdigest()[:32],
}


def put(folder: Path, stem: str, image: bytes) -> None:
    (folder / f"{stem}.jpg").write_bytes(image)
    (folder / f"{stem}.txt").write_text("0 0.5 0.5 0.2 0.2\n")


def jpeg(pixels: np.ndarray) -> bytes:
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()


def frames_of(video: str) -> list[bytes]:
    capture, frames = cv2.VideoCapture(video), []
    while (pixels := capture.read()[1]) is not None:
        frames.append(jpeg(scaled(pixels, 400)))
    return frames


def leak(videos: list[list[bytes]], naming: str) -> str:
    """The share of validation frames whose previous or next frame is in training, and validation's own share."""
    truth: dict[str, tuple[int, int]] = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "classes.txt").write_text("fish\n")
        for video, frames in enumerate(videos):
            for frame, image in enumerate(frames):
                stem = NAMINGS[naming](video, frame, len(truth))
                truth[f"{stem}.jpg"] = video, frame
                put(Path(folder), stem, image)
        dataset = open_dataset(folder)
        train, val = ({truth[sample.name] for sample in dataset.samples(split)} for split in ("train", "val"))
    leaking = sum(bool({(video, frame - 1), (video, frame + 1)} & train) for video, frame in val)
    return f"{leaking / len(val):.1%} ({len(val) / len(truth):.0%})"


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("videos", nargs=-1, required=True)
def leaks(videos: tuple[str, ...]) -> None:
    frames = [frames_of(video) for video in videos]
    rows = []
    for (which, chosen), step in itertools.product(
        (("all", frames), ("the longest", [max(frames, key=len)])), (1, 5, 25)
    ):
        kept = [each[::step] for each in chosen]
        row = {"Videos": which, "Every": step, "Frames": sum(map(len, kept))}
        rows.append(row | {naming: leak(kept, naming) for naming in NAMINGS})
    print_table(rows)


@main.command("time")
@click.option("--data", required=True)
@click.option("--images", default=100_000)
@click.option("--size", default=640, help="The images' width.")
@click.option("--folder", type=Path, help="Keep the images here, or use those that are.")
def timing(data: str, images: int, size: int, folder: Path | None) -> None:
    """Times the carving of a split, on clips of 100 frames that pan across the dataset's images."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = folder or Path(scratch)
        if not (folder / "classes.txt").exists():
            write_clips(data, folder, images, size)
        began = time.process_time()
        source = Source(folder, lambda count, total: None)
        read = time.process_time()
        summary = source.dataset(Splitting()).summary
        ended = time.process_time()
        pixels = decode(source.splitter.images[0].path.read_bytes(), "")
    thumbnails = -time.process_time()
    for _ in range(images):
        thumbnail(pixels)
    thumbnails += time.process_time()
    without, added = read - began - thumbnails, ended - read + thumbnails
    row = {"Images": summary.image_count, "Held out": summary.splits["val"].images}
    print_table([row | {"Reading, CPU s": f"{without:.1f}", "Added": f"{added:.1f} ({added / without:.0%})"}])


def write_clips(data: str, folder: Path, count: int, size: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    random, height = np.random.default_rng(0), size * 3 // 4
    scenes = itertools.cycle(open_dataset(data).samples("train"))
    for number in range(count):
        if not number % 100:
            scene = cv2.resize(decode(next(scenes).image, ""), (2 * size, 2 * size))
            start, end = random.integers(size, size=(2, 2))
        left, top = (start + (end - start) * (number % 100) // 100).tolist()
        put(folder, f"{number:07d}", jpeg(scene[top : top + height, left : left + size]))
    (folder / "classes.txt").write_text("fish\n")


if __name__ == "__main__":
    main()
