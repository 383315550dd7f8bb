"""COCO's mAP, and the curves around it. hotcoco does the matching."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import hotcoco
import msgspec
import numpy as np
from numpy.typing import NDArray

from aro_datasets.schema import Annotation
from aro_detector.scoring.limits import ORDINARY, limits_for

Array = NDArray[np.float64]

CONFIDENCES = np.arange(101) / 100

_PAIRS_AT_ONCE = 30_000_000


class Scores(msgspec.Struct, frozen=True):
    """The mAPs, and precision, recall and F1 at IoU 0.5 and at one confidence for all classes."""

    map50: float
    map50_95: float
    precision: float
    recall: float
    f1: float


class Curves(msgspec.Struct, frozen=True):
    """A class's curves. Each has 101 values, at 0, 0.01, ..., 1."""

    precision_by_recall: list[float]
    precision_by_confidence: list[float]
    recall_by_confidence: list[float]
    f1_by_confidence: list[float]


class Breakdown(NamedTuple):
    """A split's scores, overall and by class, at one confidence."""

    confidence: float
    overall: Scores
    by_label: dict[int, tuple[Scores, Curves]]
    """Only the classes that have boxes."""
    confusion: list[list[int]]
    """A row for each true class and a column for each predicted one. The last of each is the background."""


class Scorer:
    """Holds a split's ground truth, which is indexed once for any number of evaluations.

    Detections are rows of image index, left, top, width, height, score, label.
    """

    def __init__(self, annotations: Sequence[Annotation], class_count: int) -> None:
        corners = np.concatenate([annotation.boxes for annotation in annotations]).astype(np.float64)
        labels = np.concatenate([annotation.labels for annotation in annotations]).astype(np.int64)
        crowd = np.concatenate([annotation.crowd for annotation in annotations])
        self.box_counts = np.bincount(labels[~crowd], minlength=class_count)
        self.limits = limits_for(annotations)
        self._crowded, self._image_count = self.limits.scored > ORDINARY.scored, len(annotations)
        self._truth = hotcoco.COCO.from_arrays(
            images=[
                {"id": index, "width": each.width, "height": each.height} for index, each in enumerate(annotations)
            ],
            categories=[{"id": label, "name": str(label)} for label in range(class_count)],
            image_ids=np.repeat(np.arange(len(annotations)), [len(each.labels) for each in annotations]),
            category_ids=labels,
            boxes=np.column_stack([corners[:, :2], corners[:, 2:] - corners[:, :2]]),
            iscrowd=crowd,
        )

    def score(self, detections: Array) -> dict[str, float]:
        precision = self._evaluate(detections)[1]
        return {"map50": float(precision[0].mean()), "map50_95": float(precision.mean())}

    def by_class(self, detections: Array) -> list[float | None]:
        """Each class's AP50-95, or None for a class without boxes."""
        scores = iter(self._evaluate(detections)[1].mean((0, 1)).tolist())
        return [next(scores) if count else None for count in self.box_counts]

    def break_down(self, detections: Array, confidence: float | None = None) -> Breakdown:
        """Score each class at `confidence`, or else where the classes' mean F1 is highest."""
        evaluation, by_recall = self._evaluate(detections)
        labels = np.flatnonzero(self.box_counts)
        parts = starmap(self._matched, self._parts(detections)) if self._crowded else [evaluation]
        hits, found = sum(map(partial(_counts_by_confidence, labels=labels.tolist()), parts), np.array(0))
        truth = self.box_counts[labels, None]
        rates = np.stack([hits / np.maximum(found, 1), hits / truth, 2 * hits / (found + truth)])
        mean_f1 = rates[2].mean(0)
        # Of equally good confidences, the middle one is the safest to use.
        ties = np.flatnonzero(mean_f1 == mean_f1.max())
        best = ties[len(ties) // 2] if confidence is None else np.abs(CONFIDENCES - confidence).argmin()

        def scores(which: int | slice) -> Scores:
            own = by_recall[..., which]
            return Scores(*(float(each.mean()) for each in (own[0], own, *rates[:, which, best])))

        by_label = {
            label: (scores(index), Curves(by_recall[0, :, index].tolist(), *rates[:, index].tolist()))
            for index, label in enumerate(labels.tolist())
        }
        if self._crowded:
            evaluation = hotcoco.COCOeval(self._truth, self._truth.load_res(detections), "bbox")
        confusion = evaluation.confusion_matrix(0.5, len(detections) or None, CONFIDENCES[best])["matrix"]
        return Breakdown(float(CONFIDENCES[best]), scores(slice(None)), by_label, confusion.tolist())

    def _evaluate(self, detections: Array) -> tuple[hotcoco.COCOeval, Array]:
        """Match, and give the precision by IoU threshold, recall and class, for the classes that have boxes."""
        evaluation = self._streamed(detections) if self._crowded else self._matched(detections)
        evaluation.accumulate()
        assert evaluation.eval is not None
        # The last two axes are the size range and the detection limit.
        return evaluation, np.asarray(evaluation.eval["precision"])[..., 0, -1][..., self.box_counts > 0]

    def _matched(self, detections: Array, images: list[int] | None = None) -> hotcoco.COCOeval:
        evaluation = hotcoco.COCOeval(self._truth, self._truth.load_res(detections), "bbox")
        self._set_limits(evaluation.params)
        if images:
            evaluation.params.img_ids = images
        evaluation.evaluate()
        return evaluation

    def _streamed(self, detections: Array) -> hotcoco.COCOeval:
        """Match a few images at a time, and keep only totals. Overlaps take 100 MB for 3,000 objects."""
        self._set_limits(params := hotcoco.Params())
        stream = hotcoco.StreamingEval(self._truth.load_cats(self._truth.get_cat_ids()), params=params)
        for found, images in self._parts(detections):
            truth = self._truth.load_anns(self._truth.get_ann_ids(img_ids=images))
            stream.update(self._truth.load_imgs(images), truth, found)
        return stream.finalize()

    def _parts(self, detections: Array) -> Iterator[tuple[Array, list[int]]]:
        """The detections of a few images at a time, and those images."""
        size = max(1, _PAIRS_AT_ONCE // self.limits.scored**2)
        for first in range(0, self._image_count, size):
            images = range(first, min(first + size, self._image_count))
            yield detections[(detections[:, 0] >= first) & (detections[:, 0] < images.stop)], list(images)

    def _set_limits(self, params: hotcoco.Params) -> None:
        params.area_rng, params.area_rng_lbl, params.max_dets = params.area_rng[:1], ["all"], [self.limits.scored]


def _counts_by_confidence(evaluation: hotcoco.COCOeval, labels: list[int]) -> Any:
    """(2, labels, CONFIDENCES): the right detections at IoU 0.5, and all of them but those on a crowd."""
    matches: dict[int, list[tuple[float, bool]]] = defaultdict(list)
    for each in evaluation.eval_imgs:
        if each:
            rows = zip(each["dtScores"], each["dtMatched"][0], each["dtIgnore"][0], strict=True)
            matches[each["category_id"]] += [(score, right) for score, right, ignored in rows if not ignored]
    counts = []
    for label in labels:
        score, right = np.array(sorted(matches[label])).reshape(-1, 2).T
        counts.append([len(each) - np.searchsorted(each, CONFIDENCES) for each in (score[right > 0], score)])
    return np.moveaxis(np.array(counts), 1, 0)
