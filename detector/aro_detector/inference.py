"""From a model's raw outputs to boxes in the original images."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aro_detector.boxes import diou
from aro_detector.data import DeviceSplit
from aro_detector.models.detector import Detector
from aro_detector.models.head import OBJECTNESS, decode_boxes, site_table

MAX_DETECTIONS = 300
MIN_SCORE = 0.001

_CANDIDATES = 2048
_PIXELS_PER_PASS = {"cpu": 1 << 19, "cuda": 1 << 24}
_IMAGES_PER_NMS = {"cpu": 32, "cuda": 1024}


def best_candidates(outputs: Tensor, sites: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes (4, images, candidates), scores and labels of the likeliest (site, class) pairs, best first."""
    chances = outputs[..., OBJECTNESS:].sigmoid()
    # Objectness and class both estimate the IoU, so their geometric mean does too.
    products = (chances[..., :1] * chances[..., 1:]).nan_to_num(0).flatten(1)
    products, pairs = products.topk(min(_CANDIDATES, products.shape[1]), 1)
    class_count = chances.shape[-1] - 1
    site = pairs // class_count
    logits = outputs[..., :OBJECTNESS].movedim(-1, 0).gather(2, site.expand(OBJECTNESS, -1, -1))
    return decode_boxes(logits.nan_to_num(0), sites.T[:, site]), products.sqrt(), pairs % class_count


def diou_nms(boxes: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """Greedy DIoU-NMS within each class, on all images at once.

    Returns the survivors' indices and scores, (images, at most MAX_DETECTIONS). Unused places score zero.
    """
    remaining = scores.clone()
    survivors, survivor_scores = [], []
    for _ in range(min(MAX_DETECTIONS, scores.shape[1])):
        score, best = remaining.max(1, keepdim=True)
        survivors.append(best)
        survivor_scores.append(score)
        overlap = diou(boxes, boxes.gather(2, best.expand(4, -1, -1)))
        remaining.masked_fill_((overlap > threshold) & (labels == labels.gather(1, best)), 0).scatter_(1, best, 0)
    return torch.cat(survivors, 1), torch.cat(survivor_scores, 1)


@torch.no_grad()
def detect(model: Detector, split: DeviceSplit, nms_iou: float) -> NDArray[np.float64]:
    """A row for each detection: image index, left, top, width, height, score, label. Always in fp32."""
    kind = split.images.device.type
    sites = site_table(model.anchors, split.imgsz, split.imgsz)
    per_pass = max(1, _PIXELS_PER_PASS[kind] // split.imgsz**2)
    found = []
    for group in split.images.split(_IMAGES_PER_NMS[kind]):
        parts = [
            best_candidates(model(images.permute(0, 3, 1, 2) / 255), sites) for images in group.split(per_pass)
        ]
        boxes, scores, labels = (torch.cat(field, -2) for field in zip(*parts, strict=True))
        kept, scores = diou_nms(boxes, scores, labels, nms_iou)
        found.append(
            torch.cat([boxes.gather(2, kept.expand(4, -1, -1)), scores[None], labels.gather(1, kept)[None]])
        )
    return _in_original_pixels(torch.cat(found, 1).movedim(0, -1).cpu().double().numpy(), split)


def _in_original_pixels(found: NDArray[np.float64], split: DeviceSplit) -> NDArray[np.float64]:
    image, place = np.nonzero(found[..., 4] >= MIN_SCORE)
    rows = found[image, place]
    original = np.array([(annotation.width, annotation.height) for annotation in split.annotations])[image]
    scale = original / split.sizes.cpu().numpy()[image]
    low = np.clip((rows[:, :2] - rows[:, 2:4] / 2) * scale, 0, original)
    high = np.clip((rows[:, :2] + rows[:, 2:4] / 2) * scale, 0, original)
    return np.column_stack([image, low, high - low, rows[:, 4:]])[(high > low).all(1)]
