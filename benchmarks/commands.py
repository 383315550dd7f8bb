"""Times `aro data shard`, `eval` and `predict` with start-up, and one frame's prediction, beside Ultralytics.

    python benchmarks/commands.py --data aquarium --weights best.pt

The peer's models are untrained. They find no boxes to suppress or draw, which favours them.
"""

import shutil
import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
from contenders.peer import import_offline
from harness import hardware, print_table, run_watched, write_yolo

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.images import decode
from aro_detector.inference.prediction import Predictor
from aro_detector.training.weights import Weights

PEERS = "yolov5n", "yolo11n", "yolo26n"
_PEER_PROGRAM = """
import sys
from contenders.peer import import_offline
folder, cores, weights, mode, source, imgsz = sys.argv[1:]
model = import_offline(folder, int(cores)).YOLO(weights)
options = {"imgsz": int(imgsz), "project": folder, "batch": 16}
if mode == "val":
    model.val(data=source, plots=False, **options)
else:
    for _ in model.predict(source, save=True, stream=True, **options):
        pass
"""


@click.command(help=__doc__)
@click.option("--data", required=True)
@click.option("--weights", "files", required=True, multiple=True, type=click.Path(exists=True, resolve_path=True))
@click.option("--copies", default=4, help="Of the training images, for the large input.")
def main(data: str, files: tuple[str], copies: int) -> None:
    machine, dataset = hardware(), open_dataset(data)
    ours = [Weights.from_bytes(Path(file).read_bytes(), file) for file in files]
    imgsz = ours[0].imgsz
    click.echo(f"{machine.description}; {imgsz} px\n")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        ultralytics = import_offline(name, machine.cores)
        from ultralytics.nn.tasks import DetectionModel

        # It takes a file that is named after a model for one to download.
        peer_files = {each: scratch / f"peer{number}.pt" for number, each in enumerate(PEERS)}
        for each, file in peer_files.items():
            model = ultralytics.YOLO(f"{each}.yaml")
            model.model = DetectionModel(f"{each}.yaml", nc=len(ours[0].classes), verbose=False)
            model.save(file)

        def seconds(*command: object) -> str:
            for leftover in ("out", "cache"):
                shutil.rmtree(scratch / leftover, ignore_errors=True)
            usage = run_watched([[sys.executable, *command]], {"ARO_CACHE_DIR": str(scratch / "cache")})
            return f"{usage.seconds:.1f}"

        def aro(*arguments: object) -> str:
            return seconds("-m", "aro_cluster", *arguments)

        def peer(mode: str, source: object) -> str:
            return seconds("-c", _PEER_PROGRAM, name, machine.cores, peer_files[PEERS[0]], mode, source, imgsz)

        small, large = (write_yolo(dataset, scratch / f"data{count}", count) for count in (1, copies))
        timed = [("eval", aro("eval", files[0], "--data", small), peer("val", small))]
        for folder in (Path(small).parent / "images/val", Path(large).parent / "images/train"):
            label = f"predict, {len(list(folder.iterdir()))} images"
            timed.append(
                (label, aro("predict", files[0], folder, "--out", scratch / "out"), peer("predict", folder))
            )
        for source in (small, large):
            label = f"data shard, {len(list(Path(source).parent.glob('images/*/*')))} images"
            timed.append((label, aro("data", "shard", source, scratch / "out"), ""))
        print_table([dict(zip(("Command", "aro s", f"{PEERS[0]} s"), row, strict=True)) for row in timed])

        predictors: dict[str, Callable[..., object]] = {
            each.architecture.model: Predictor(each, imgsz).predict for each in ours
        }
        for each in PEERS:
            predictors[each] = partial(ultralytics.YOLO(peer_files[each]).predict, imgsz=imgsz, verbose=False)
        frames = [decode(sample.image, sample.name) for sample in dataset.samples("val")]
        medians = {
            model: statistics.median(timeit.timeit(partial(predict, frame), number=1) for frame in frames)
            for model, predict in predictors.items()
        }
        print_table([{"Model": model, "ms a frame": f"{1000 * each:.1f}"} for model, each in medians.items()])


if __name__ == "__main__":
    main()
