"""A split, decoded once and kept on the device."""

from dataclasses import dataclass
from functools import cached_property, partial

import cv2
import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from aro_datasets.dataset import Annotation, Dataset, Sample
from aro_datasets.errors import AroError
from aro_datasets.images import decode, in_parallel
from aro_detector.anchors import fit_anchors
from aro_detector.metrics import Scorer

GREY = 114
"""Fills whatever no image covers."""

_MEMORY_SHARE = 0.7


@dataclass(frozen=True)
class DeviceSplit:
    images: Tensor
    """(images, imgsz, imgsz, 3) uint8. The long side is scaled to imgsz; padding is at the right or bottom."""
    sizes: Tensor
    """(images, 2): width and height without the padding."""
    boxes: Tensor
    """(boxes, 4): corners in `images`, image after image, without crowd boxes."""
    labels: Tensor
    first_box: Tensor
    box_counts: Tensor
    annotations: list[Annotation]
    """On the host, in the original images' coordinates."""

    @property
    def imgsz(self) -> int:
        return self.images.shape[1]

    def __len__(self) -> int:
        return len(self.images)


def load_split(dataset: Dataset, split: str, imgsz: int, device: torch.device) -> DeviceSplit:
    samples = dataset.samples(split)
    images = _allocate(dataset.summary.splits[split].images, imgsz, device)
    sizes, boxes, labels, annotations = [], [], [], []
    for image, (pixels, annotation) in zip(images, in_parallel(partial(_scaled, imgsz), samples), strict=True):
        height, width = pixels.shape[:2]
        image[:height, :width] = torch.from_numpy(pixels)
        scale = np.array([width / annotation.width, height / annotation.height] * 2, np.float32)
        sizes.append((width, height))
        boxes.append(annotation.boxes[~annotation.crowd] * scale)
        labels.append(annotation.labels[~annotation.crowd])
        annotations.append(annotation)
    counts = torch.tensor([len(row) for row in labels], device=device)
    return DeviceSplit(
        images,
        sizes=torch.tensor(sizes, dtype=torch.float32, device=device),
        boxes=torch.from_numpy(np.concatenate(boxes)).to(device),
        labels=torch.from_numpy(np.concatenate(labels)).to(device, torch.int64),
        first_box=counts.cumsum(0) - counts,
        box_counts=counts,
        annotations=annotations,
    )


class TrainingData:
    """What all trainings on one dataset at one size share. None of them changes it."""

    def __init__(self, dataset: Dataset, imgsz: int, device: torch.device) -> None:
        self.classes = dataset.summary.classes
        self.train = load_split(dataset, "train", imgsz, device)
        self.val = load_split(dataset, "val", imgsz, device)
        self.scorer = Scorer(self.val.annotations, len(self.classes))

    @cached_property
    def anchors(self) -> Tensor:
        corners = self.train.boxes.cpu().numpy()
        return torch.from_numpy(fit_anchors(corners[:, 2:] - corners[:, :2]))


def _allocate(count: int, imgsz: int, device: torch.device) -> Tensor:
    needed = count * imgsz * imgsz * 3
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if needed > _MEMORY_SHARE * free:
        raise AroError(
            f"{count} images at {imgsz} px take {needed / 2**30:.1f} GiB, which leaves too little of the "
            f"{free / 2**30:.1f} GiB free on the {device.type} device. Use a smaller --imgsz or fewer images."
        )
    return torch.full((count, imgsz, imgsz, 3), GREY, dtype=torch.uint8, device=device)


def _scaled(imgsz: int, sample: Sample) -> tuple[NDArray[np.uint8], Annotation]:
    pixels = decode(sample.image, sample.name)
    height, width = pixels.shape[:2]
    factor = imgsz / max(height, width)
    size = max(1, round(width * factor)), max(1, round(height * factor))
    scaled = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if factor < 1 else cv2.INTER_LINEAR)
    return np.asarray(scaled, np.uint8), sample.annotation
