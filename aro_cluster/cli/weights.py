"""aro eval, aro predict, aro convert"""

from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from aro_cluster.cli.options import EXISTING_PATH, OUTPUT_FOLDER, data_option, json_option
from aro_cluster.display.output import note, progress_bar, refuse_unreadable, result, result_json, table
from aro_detector.config import settings_file
from aro_detector.config.settings import DEFAULT_CONFIDENCE, TrainSettings

if TYPE_CHECKING:
    from aro_detector.inference.evaluation import Evaluation
    from aro_detector.scoring.metrics import Scores
    from aro_detector.training.weights import Weights

_COMPARED_IMAGES = 32

imgsz_option = click.option("--imgsz", type=int, help="Image size in pixels. By default, the one trained at.")


@click.command("eval")
@click.argument("weights")
@data_option
@click.option(
    "--split", help="train, val or test. By default val, or the only split, or all of a dataset without any."
)
@imgsz_option
@click.option("--out", type=OUTPUT_FOLDER, help="A folder for the PR and F1 curves and the confusion matrix.")
@json_option
def evaluate(
    weights: str, data: str, split: str | None, imgsz: int | None, out: Path | None, as_json: bool
) -> None:
    """Score WEIGHTS on a dataset: COCO's mAP, each class's scores, and the model's size and speed.

    \b
    Example:
      aro eval runs/final/best.pt --data my-dataset --split test --out runs/final-test
    """
    from aro_cluster.display.data import announced, open_with_progress
    from aro_datasets.storage.outputs import OutputFolder
    from aro_detector.inference import evaluation

    folder = out and OutputFolder(out, "eval")
    loaded = _load(weights, imgsz)
    dataset = announced(open_with_progress(data).for_scoring(split, loaded.trained_on))
    scored = evaluation.evaluate(loaded, dataset, split, imgsz)
    if folder:
        from aro_detector.inference.plots import evaluation_plots

        with folder:
            for name, content in (evaluation_plots(scored) | {"scores.json": msgspec.json.encode(scored)}).items():
                folder.place(name).write_bytes(content)
        note(f"The curves and the confusion matrix are in {out}.")
    if as_json:
        result_json(scored)
    else:
        result("\n".join(_summary(scored)))


@click.command()
@click.argument("weights")
@click.argument("source", type=EXISTING_PATH)
@click.option("--out", required=True, type=OUTPUT_FOLDER, help="A folder for the results.")
@click.option("--conf", default=DEFAULT_CONFIDENCE, show_default=True, help="The lowest score that is kept.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["parquet", "coco"], case_sensitive=False),
    default="parquet",
    show_default=True,
)
@click.option("--draw/--no-draw", default=True, help="Write copies with the boxes drawn in.  [default: draw]")
@click.option("--all-classes", is_flag=True, help="Let an object have a box for each likely class.")
@click.option("--heatmaps", is_flag=True, help="Also write heat maps of where the model looks.")
@imgsz_option
def predict(
    weights: str,
    source: Path,
    out: Path,
    conf: float,
    form: str,
    draw: bool,
    all_classes: bool,
    heatmaps: bool,
    imgsz: int | None,
) -> None:
    """Find the objects in SOURCE: an image, a video, or a folder of them.

    \b
    Example:
      aro predict runs/final/best.pt dive-12.mp4 --out predictions
    """
    from aro_datasets.decoding.file_types import MEDIA_SUFFIXES
    from aro_datasets.imaging.media import list_media, range_of
    from aro_datasets.imaging.predictions import write_coco, write_parquet
    from aro_datasets.storage.outputs import OutputFolder
    from aro_detector.inference.prediction import Predictor
    from aro_detector.inference.prediction_folder import PredictionFolder

    if not 0 < conf <= 1:
        raise click.ClickException(f"--conf must be above 0 and at most 1, not {conf:g}.")
    media = list_media(source, MEDIA_SUFFIXES, out)
    folder = OutputFolder(out, "predict", (each.path for each in media))
    loaded = _load(weights, imgsz)
    # Unless the weights were trained on 8-bit images, the range here is only compared with theirs.
    measured = range_of(media if loaded.sample_range is None else media[:: len(media) // _COMPARED_IMAGES + 1])
    if remark := loaded.range_remark(measured):
        note(remark)
    predictor = Predictor(loaded, imgsz, conf, not all_classes)
    done = PredictionFolder(predictor, folder, draw, heatmaps, loaded.range_for(measured))
    name, write = ("predictions.json", write_coco) if form == "coco" else ("predictions.parquet", write_parquet)
    with folder, progress_bar("Predicting", len(media)) as advance:
        done.add(media, advance)
        write(file := folder.place(name), done.predictions, loaded.classes)
    result(f"{file}: {sum(len(each.boxes) for each in done.predictions)} boxes in {len(done.predictions)} images")
    refuse_unreadable(done.errors)


@click.command()
@click.argument("weights")
@click.option(
    "-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), metavar="FILE.onnx"
)
@imgsz_option
def convert(weights: str, output: Path, imgsz: int | None) -> None:
    """Write WEIGHTS as a fused ONNX model, after checking it against torch.

    \b
    Example:
      aro convert runs/final/best.pt -o detector.onnx
    """
    from aro_datasets.decoding.sample_ranges import in_words
    from aro_datasets.storage.outputs import write_named_file
    from aro_detector.inference.onnx_export import to_onnx

    if output.suffix.lower() != ".onnx":
        raise click.ClickException(f"-o must end in .onnx, which {output} does not.")
    loaded = _load(weights, imgsz)
    imgsz = imgsz or loaded.imgsz
    write_named_file(output, to_onnx(loaded, imgsz))
    if sample_range := loaded.range_for(None):
        note(f"This model expects images that are not 8-bit to be scaled so that {in_words(sample_range)}.")
    if loaded.enhance != "none":
        note("This model expects enhanced images. Apply aro_datasets.enhancement.enhance after scaling them.")
    outputs = loaded.architecture.family.onnx_outputs
    result(f"{output}: takes (N, 3, {imgsz}, {imgsz}) RGB on 0..1, and gives {outputs}")


def _load(location: str, imgsz: int | None) -> "Weights":
    from aro_datasets.storage.store import read_location
    from aro_detector.training.weights import Weights

    if imgsz is not None:
        settings_file.convert(TrainSettings, {"imgsz": imgsz}, "hyperparameters")  # It has training's limits.
    return Weights.from_bytes(read_location(location), location)


def _summary(scored: "Evaluation") -> list[str]:
    def row(name: str, boxes: int, scores: "Scores") -> list[object]:
        figures = scores.map50, scores.map50_95, scores.precision, scores.recall, scores.f1
        return [name, boxes, *(f"{figure:.3f}" for figure in figures)]

    origin = (
        "the best for the mean F1 on val" if scored.confidence_from == "val" else "the default of `aro predict`"
    )
    rows = [row(each.name, each.boxes, each) for each in scored.classes]
    total = row("all", sum(each.boxes for each in scored.classes), scored)
    return [
        f"{scored.split}: mAP50 {scored.map50:.4f}, mAP50-95 {scored.map50_95:.4f}",
        "",
        *table([["", "boxes", "AP50", "AP50-95", "precision", "recall", "F1"], *rows, total]),
        "",
        f"Precision, recall and F1 are at confidence {scored.confidence:.2f}, {origin}.",
        *scored.remarks,
        f"{scored.parameters:,} parameters, {scored.gflops:.2f} GFLOPs at {scored.imgsz} px, "
        f"{scored.fps:.0f} frames a second on {scored.device}",
    ]
