"""Scoring a weights file on a dataset."""

import numpy as np
from numpy.typing import NDArray

from aro_datasets.dataset import Dataset
from aro_datasets.decoded import DecodedSplit
from aro_datasets.errors import AroError
from aro_detector.data import ImageSource
from aro_detector.inference import SplitDetector, in_original_pixels
from aro_detector.lanes import Lane
from aro_detector.metrics import Scorer
from aro_detector.runtime import start_runtime
from aro_detector.weights import Weights


def evaluate(weights: Weights, dataset: Dataset, split: str = "val", imgsz: int | None = None) -> dict[str, float]:
    """mAP50 and mAP50-95, at the size the weights were trained at unless another is given."""
    classes = dataset.summary.classes
    to_dataset_label = _label_map(weights.classes, classes)
    decoded = DecodedSplit(dataset, split, imgsz or weights.imgsz)
    if not dataset.summary.splits[split].boxes:
        raise AroError(f"The {split} split has no boxes to score against.")
    detections = detect_split(weights, decoded)
    detections[:, -1] = np.take(to_dataset_label, detections[:, -1].astype(int))
    return Scorer(decoded.annotations, len(classes)).score(detections[detections[:, -1] >= 0])


def detect_split(weights: Weights, split: DecodedSplit) -> NDArray[np.float64]:
    device = start_runtime().device
    images, model = ImageSource(split, device, resident=False), weights.for_inference(device)
    return in_original_pixels(SplitDetector(lambda: model, weights.nms_iou, images, Lane())(images), split)


def _label_map(trained: list[str], present: list[str]) -> list[int]:
    """Classes are matched by name, because two exports of one dataset may number them differently."""
    if trained == present:
        return list(range(len(trained)))
    if unknown := [name for name in present if name not in trained]:
        raise AroError(
            f"The weights were not trained on {', '.join(unknown)}. Their classes: {', '.join(trained)}."
        )
    return [present.index(name) if name in present else -1 for name in trained]
