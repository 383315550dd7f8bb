"""Pictures of a dataset: its label statistics, and a sheet of samples."""

import io
import warnings

import cv2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from aro_datasets.images import decode, scaled
from aro_datasets.imaging.drawing import tile, with_boxes
from aro_datasets.schema import Dataset, Sample, Summary

_COLUMNS, _ROWS, _SAMPLE_SIZE = 6, 4, 320
_MOST_CLASSES, _LONGEST_NAME = 40, 24


def pictures_of(dataset: Dataset) -> dict[str, bytes]:
    """Draws both pictures, by file name. They show the training split, and the class counts every split."""
    count = dataset.summary.splits["train"].images
    shown = set(np.linspace(0, count - 1, _COLUMNS * _ROWS).round().tolist())
    boxes, tiles = [], []
    for index, sample in enumerate(dataset.samples("train")):
        boxes.append(sample.annotation.relative_boxes)
        if index in shown:
            tiles.append(_drawn(sample, dataset.summary))
    tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % _COLUMNS)
    sheet = np.vstack([np.hstack(tiles[start : start + _COLUMNS]) for start in range(0, len(tiles), _COLUMNS)])
    # Class names are text, not formulas, and may be in a script that the font lacks.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        _statistics(dataset.summary, boxes).savefig(png := io.BytesIO(), format="png", dpi=110)
    return {"labels.png": png.getvalue(), "samples.jpg": cv2.imencode(".jpg", sheet[..., ::-1])[1].tobytes()}


def _drawn(sample: Sample, summary: Summary) -> np.ndarray:
    image, truth = scaled(decode(sample.image, sample.name, summary.sample_range), _SAMPLE_SIZE), sample.annotation
    corners = truth.boxes * image.shape[1] / truth.width
    rows = np.column_stack([corners[:, :2], corners[:, 2:] - corners[:, :2], np.ones(len(corners)), truth.labels])
    return tile(with_boxes(image, rows, summary.classes, scores=False), sample.name[:_LONGEST_NAME])


def _statistics(summary: Summary, by_image: list[np.ndarray]) -> Figure:
    figure = Figure((11, 9), layout="constrained")
    (classes, crowding), (centres, sizes) = figure.subplots(2, 2)
    order = np.argsort(-np.array(summary.splits["train"].boxes_per_class), kind="stable")[:_MOST_CLASSES]
    before = np.zeros(len(order))
    for split, counts in summary.splits.items():
        own = np.array(counts.boxes_per_class)[order]
        classes.barh(range(len(order)), own, left=before, label=split)
        before += own
    classes.set_yticks(range(len(order)), [summary.classes[label][:_LONGEST_NAME] for label in order])
    classes.set(title="Boxes in each class", ylim=(len(order) - 0.5, -0.5))
    classes.legend(frameon=False)
    per_image = list(map(len, by_image))
    step = max(per_image) // 60 + 1
    crowding.hist(per_image, (np.arange(0, max(per_image) + step + 1, step) - 0.5).tolist())
    crowding.set(title="Boxes in an image", ylabel="Images")
    low, high = np.hsplit(np.concatenate(by_image), 2)
    centres.hist2d(*((low + high) / 2).T, 40, range=[(0, 1), (0, 1)], cmap="Blues")
    centres.set(title="Centres of the boxes", xlabel="x", ylabel="y", ylim=(1, 0))
    sizes.hist2d(*(high - low).clip(0.003, 1).T, np.geomspace(0.003, 1, 41), cmap="Blues")
    sizes.set(title="Sizes, as shares of the image", xlabel="Width", ylabel="Height", xscale="log", yscale="log")
    for axis in (sizes.xaxis, sizes.yaxis):
        axis.set_major_formatter("{x:g}")
    return figure
