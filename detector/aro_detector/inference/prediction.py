"""Boxes for images of any shape, each padded no more than the model needs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from aro_datasets.enhancement import Image
from aro_datasets.images import letterbox
from aro_detector.config.settings import DEFAULT_CONFIDENCE
from aro_detector.data import MAX_STRIDE
from aro_detector.device.memory import as_memory_error
from aro_detector.engine.detection import detect, in_original_pixels
from aro_detector.engine.runtime import inference_device
from aro_detector.training.weights import Weights

Boxes = NDArray[np.float64]
"""Rows of left, top, width, height, score and label, in the original image, best first."""


class Prepared(NamedTuple):
    """An image that has been scaled, enhanced and padded for the model."""

    pixels: Image
    size: tuple[int, int]
    original_size: tuple[int, int]


class Predictor:
    """Finds objects with trained weights. With `one_class`, each object gets only its likeliest class."""

    @as_memory_error()
    def __init__(
        self,
        weights: Weights,
        imgsz: int | None = None,
        confidence: float = DEFAULT_CONFIDENCE,
        one_class: bool = True,
    ) -> None:
        self.weights, self.imgsz, self._confidence = weights, imgsz or weights.imgsz, confidence
        self._one_class = one_class
        self.device = inference_device()
        self.model = weights.for_inference(self.device)

    def predict(self, image: Image) -> Boxes:
        return self.predict_prepared([self.prepare(image)])[0]

    def prepare(self, image: Image) -> Prepared:
        """Scale, enhance and pad an image. It uses no torch, so any thread may do it."""
        return Prepared(*letterbox(image, self.imgsz, MAX_STRIDE, self.weights.enhance), image.shape[1::-1])

    @as_memory_error()
    @torch.inference_mode()
    def predict_prepared(self, images: Sequence[Prepared]) -> list[Boxes]:
        """Find each image's boxes. Only images of one shape are batched, so that none gets extra padding."""
        by_shape = defaultdict(list)
        boxes: dict[int, Boxes] = {}
        for index, image in enumerate(images):
            by_shape[image.pixels.shape].append(index)
        for indices in by_shape.values():
            pixels, sizes, originals = map(np.array, zip(*(images[index] for index in indices), strict=True))
            found = detect(
                self.model,
                torch.from_numpy(pixels).to(self.device),
                self.weights.decoding,
                self._confidence,
                one_class=self._one_class,
            )
            rows = in_original_pixels(found.cpu(), sizes, originals, self._confidence)
            boxes |= {index: rows[rows[:, 0] == place, 1:] for place, index in enumerate(indices)}
        return [boxes[index] for index in range(len(images))]

    @as_memory_error()
    def heat(self, image: Prepared) -> NDArray[np.float32]:
        """Map where the model looks, on 0..1, at the scaled size."""
        pixels = torch.from_numpy(image.pixels).to(self.device)[None].permute(0, 3, 1, 2) / 255
        width, height = image.size
        return self.model.heat_maps(pixels)[0, :height, :width].cpu().numpy()
