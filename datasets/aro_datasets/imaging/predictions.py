"""Files of predicted boxes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from aro_datasets.text import as_unicode


class Prediction(NamedTuple):
    """The boxes for one image, or one frame of a video."""

    source: str
    frame: int | None
    size: tuple[int, int]
    boxes: NDArray[np.float64]
    """Rows of left, top, width, height, score and label."""


def write_parquet(path: Path, predictions: Sequence[Prediction], classes: Sequence[str]) -> None:
    """Writes a table with a row for each box."""
    boxes = np.concatenate([np.empty((0, 6)), *(each.boxes for each in predictions)])
    owner = np.repeat(np.arange(len(predictions)), np.array([len(each.boxes) for each in predictions], int))
    labels = boxes[:, 5].astype(np.int32)
    columns = {
        "source": pa.array([as_unicode(each.source) for each in predictions], pa.string()).take(owner),
        "frame": pa.array([each.frame for each in predictions], pa.int32()).take(owner),
        "label": labels,
        "class": pa.array(classes).take(labels),
        "score": boxes[:, 4],
        **dict(zip(("left", "top", "width", "height"), boxes.T, strict=False)),
    }
    with path.open("wb") as file:
        pq.write_table(pa.table(columns), file)


def write_coco(path: Path, predictions: Sequence[Prediction], classes: Sequence[str]) -> None:
    """Writes a COCO dataset whose annotations have scores, and can serve as results. All ids start at 1."""
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, (source, frame, (width, height), boxes) in enumerate(predictions, 1):
        images.append({"id": number, "file_name": as_unicode(source), "width": width, "height": height})
        images[-1] |= {} if frame is None else {"frame": frame}
        for *box, score, label in boxes.tolist():
            ids = {"id": len(annotations) + 1, "image_id": number, "category_id": int(label) + 1}
            annotations.append(ids | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0, "score": score})
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    info = {"description": "Model-labelled by aro predict"}
    document = {"info": info, "images": images, "annotations": annotations, "categories": categories}
    path.write_bytes(msgspec.json.encode(document))
