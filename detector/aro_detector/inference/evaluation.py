"""Scoring a weights file on a dataset."""

import itertools
import statistics
import timeit
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from aro_datasets.dataset.decoded import DecodedSplit
from aro_datasets.errors import AroError
from aro_datasets.images import decode
from aro_datasets.schema import Dataset, Summary
from aro_detector.config.settings import DEFAULT_CONFIDENCE
from aro_detector.data.loading import ImageSource
from aro_detector.device.lanes import DEVICE_GATE, Lane
from aro_detector.device.memory import as_memory_error
from aro_detector.engine.detection import SplitDetector, in_original_pixels
from aro_detector.engine.pool import ENGINES
from aro_detector.engine.runtime import device_name
from aro_detector.inference.flops import gflops
from aro_detector.inference.prediction import Predictor
from aro_detector.scoring.metrics import Breakdown, Curves, Scorer, Scores
from aro_detector.training.weights import Weights

_TIMED_FRAMES = 8
_HANDFUL = 5
_SWAY = 0.05
"""As a share of the mean."""


class ClassScores(Scores, frozen=True):
    name: str
    boxes: int
    curves: Curves


class Evaluation(Scores, frozen=True):
    """All that `aro eval` reports."""

    split: str
    confidence: float
    confidence_from: Literal["val", "default"]
    """It is chosen on the validation split, if there is one."""
    classes: list[ClassScores]
    """Those that have boxes in the split."""
    confusion: dict[str, Any]
    parameters: int
    gflops: float
    fps: float
    imgsz: int
    device: str
    remarks: list[str]
    """What to know before comparing the means."""


@as_memory_error()
def evaluate(weights: Weights, dataset: Dataset, split: str | None = None, imgsz: int | None = None) -> Evaluation:
    """Score weights on a split, and measure their size and speed. `imgsz` is by default that of their training."""
    classes, predictor = dataset.summary.classes, Predictor(weights, imgsz)
    splits, sample_range = dataset.summary.splits, weights.range_for(dataset.summary.sample_range)
    split = split or next(
        (name for name in ("val", "test", "all") if name in splits and splits[name].images), "val"
    )
    to_dataset_label = _label_map(weights.classes, dataset.summary, split)

    def scored(name: str, confidence: float | None) -> tuple[Scorer, Breakdown]:
        if name in splits and not splits[name].boxes:
            raise AroError(f"The {name} split has no boxes to score against.")
        decoded = DecodedSplit(dataset, name, predictor.imgsz, weights.enhance, sample_range)
        detections = detect_split(predictor, decoded)
        detections[:, -1] = np.take(to_dataset_label, detections[:, -1].astype(int))
        scorer = Scorer(decoded.annotations, len(classes))
        return scorer, scorer.break_down(detections[detections[:, -1] >= 0], confidence)

    # A threshold that is chosen on the split that it is judged on flatters.
    has_val = "val" in splits and splits["val"].boxes > 0
    confidence = scored("val", None)[1].confidence if has_val and split != "val" else DEFAULT_CONFIDENCE
    scorer, found = scored(split, None if split == "val" else confidence)
    by_class = [
        ClassScores(
            **msgspec.structs.asdict(scores),
            name=classes[label],
            boxes=int(scorer.box_counts[label]),
            curves=curves,
        )
        for label, (scores, curves) in found.by_label.items()
    ]
    return Evaluation(
        **msgspec.structs.asdict(found.overall),
        split=split,
        confidence=found.confidence,
        confidence_from="val" if has_val else "default",
        classes=by_class,
        confusion={"classes": [*classes, "background"], "counts": found.confusion},
        parameters=sum(each.numel() for each in predictor.model.parameters()),
        gflops=gflops(predictor.model, predictor.imgsz, predictor.device),
        fps=_frames_a_second(predictor, dataset, split),
        imgsz=predictor.imgsz,
        device=device_name(predictor.device),
        remarks=list(_remarks(by_class, weights, dataset.summary, split)),
    )


def score_split(weights: Weights, dataset: Dataset, split: str) -> dict[str, float]:
    """Compute a split's mAP alone. Other threads may be training on the device."""
    sample_range = weights.range_for(dataset.summary.sample_range)
    decoded = DecodedSplit(dataset, split, weights.imgsz, weights.enhance, sample_range)

    def detections() -> NDArray[np.float64]:
        with DEVICE_GATE.together():
            return detect_split(Predictor(weights), decoded)

    return Scorer(decoded.annotations, len(weights.classes)).score(ENGINES.with_room(detections))


def detect_split(predictor: Predictor, split: DecodedSplit) -> NDArray[np.float64]:
    """Detect in every image of a split, in fp32, as a training's validation does."""
    images, weights = ImageSource(split, predictor.device, resident=False), predictor.weights
    detector = SplitDetector(lambda: predictor.model, weights.decoding, images, Lane(), shape=weights.shape)
    return in_original_pixels(detector(images), split.sizes, split.original_sizes)


def _frames_a_second(predictor: Predictor, dataset: Dataset, split: str) -> float:
    """Time one decoded frame at a time, from its scaling to its boxes, when its shape is warm."""
    seconds, sample_range = [], predictor.weights.range_for(dataset.summary.sample_range)
    for sample in itertools.islice(dataset.samples(split), _TIMED_FRAMES):
        once = partial(predictor.predict, decode(sample.image, sample.name, sample_range))
        seconds.append(timeit.repeat(once, number=1, repeat=2)[-1])
    return 1 / statistics.median(seconds)


def _remarks(by_class: list[ClassScores], weights: Weights, summary: Summary, split: str) -> Iterator[str]:
    if split == "all":
        yield "The dataset has no splits, so all of it is scored. Images that the weights were trained on flatter."
    if remark := weights.range_remark(summary.sample_range):
        yield remark
    rare = [each for each in by_class if each.boxes <= _HANDFUL]
    if rare and (others := [each.map50_95 for each in by_class if each.boxes > _HANDFUL]):
        mean, without = statistics.mean(each.map50_95 for each in by_class), statistics.mean(others)
        if abs(without - mean) > _SWAY * mean:
            names = ", ".join(f"{each.name} ({each.boxes})" for each in rare)
            yield f"Classes with few boxes sway the mean: {names}. Without them, mAP50-95 is {without:.4f}."
    here, in_val = (_classes_with_boxes(summary, name) for name in (split, "val"))
    if in_val and (odd := sorted(set(here) ^ set(in_val))):
        yield f"The means of {split} and val are over different classes. Only one has boxes of {', '.join(odd)}."


def _classes_with_boxes(summary: Summary, split: str) -> list[str]:
    counts = summary.splits.get(split)
    return list(itertools.compress(summary.classes, counts.boxes_per_class)) if counts else []


def _label_map(trained: list[str], summary: Summary, split: str) -> list[int]:
    """Give each trained class its label in the dataset, or -1. They match by name, since exports may renumber."""
    present = summary.classes
    if trained == present:
        return list(range(len(trained)))
    if unknown := [name for name in _classes_with_boxes(summary, split) if name not in trained]:
        raise AroError(
            f"The weights were not trained on {', '.join(unknown)}. Their classes: {', '.join(trained)}."
        )
    return [present.index(name) if name in present else -1 for name in trained]
