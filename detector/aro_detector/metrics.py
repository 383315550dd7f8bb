"""COCO's mAP, computed by hotcoco."""

from collections.abc import Sequence

import hotcoco
import numpy as np
from numpy.typing import NDArray

from aro_datasets.dataset import Annotation


class Scorer:
    """Holds a split's ground truth, which is indexed once for any number of evaluations."""

    def __init__(self, annotations: Sequence[Annotation], class_count: int) -> None:
        corners = np.concatenate([annotation.boxes for annotation in annotations]).astype(np.float64)
        self._truth = hotcoco.COCO.from_arrays(
            images=[
                {"id": index, "width": each.width, "height": each.height} for index, each in enumerate(annotations)
            ],
            categories=[{"id": label, "name": str(label)} for label in range(class_count)],
            image_ids=np.repeat(np.arange(len(annotations)), [len(each.labels) for each in annotations]),
            category_ids=np.concatenate([annotation.labels for annotation in annotations]).astype(np.int64),
            boxes=np.column_stack([corners[:, :2], corners[:, 2:] - corners[:, :2]]),
            iscrowd=np.concatenate([annotation.crowd for annotation in annotations]),
        )

    def score(self, detections: NDArray[np.float64]) -> dict[str, float]:
        """`detections` has rows of image index, left, top, width, height, score, label."""
        evaluation = hotcoco.COCOeval(self._truth, self._truth.load_res(detections), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        assert evaluation.eval is not None
        # Axes: IoU threshold, recall, class, size range, detection limit. A class without boxes is all -1.
        precision = np.asarray(evaluation.eval["precision"])[..., 0, -1]
        precision = precision[..., precision[0, 0] >= 0]
        return {"map50": float(precision[0].mean()), "map50_95": float(precision.mean())}
