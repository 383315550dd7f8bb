"""From a model's raw outputs to boxes in the original images."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from aro_datasets.errors import AroError
from aro_detector.data.loading import ImageSource
from aro_detector.data.shapes import covering_size
from aro_detector.device.lanes import Lane
from aro_detector.engine.kept_features import Features, KeptFeatures
from aro_detector.families.detector import Candidates, Decoder, DecodingValues, Detector
from aro_detector.scoring.limits import ORDINARY, Limits, limits_for

MIN_SCORE = 0.001

_LEAST_PREDICTED, _PREDICTED_CANDIDATES_EACH = 5000, 10
_PIXELS_PER_PREDICTED = 8 * 8
_MOST_CAPTURED_DETECTIONS = 1000
"""Selecting each one may add twenty kernels to a graph."""
_CPU_PIXELS_PER_PASS, _GPU_PIXELS_PER_PASS = 1 << 19, 1 << 23


def _best_candidates(decoder: Decoder, outputs: Tensor, count: int, confidence: float | None) -> Candidates:
    scores = decoder.scores(outputs).nan_to_num(0)
    class_count = scores.shape[-1]
    scores = scores.flatten(1)
    if confidence is not None:
        scores = scores * (scores >= confidence)
        count = int(scores.count_nonzero(1).max().clamp(1, count))
    scores, pairs = scores.topk(min(count, scores.shape[1]), 1)
    places = pairs // class_count
    return Candidates(decoder.boxes(outputs, places).nan_to_num(0), scores, pairs % class_count, places)


@torch.no_grad()
def detect(
    model: Detector,
    images: Tensor,
    decoding: DecodingValues,
    confidence: float | None = None,
    half: bool = False,
    one_class: bool = False,
    limits: Limits = ORDINARY,
    features: Callable[[int, Tensor], Features] = lambda part, pixels: [],
) -> Tensor:
    """Find boxes, as (images, rows, 6): centre x, centre y, width, height, score, label. Unused rows score zero.

    `images` is (images, height, width, 3) uint8. The model runs in fp32, or with `half` in fp16. An image for
    which it gives anything that is not finite has NaN for its scores.
    With a `confidence`, the work follows the number of boxes above it, and there is room for one in each
    square of 8 pixels. Without, `limits` fixes the shapes.
    With `one_class`, an object keeps only its likeliest class.
    `features` may give the model's frozen features, for the numbered parts in which it takes the images.
    """
    count, height, width, _ = images.shape
    decoder = model.decoder(height, width)
    if confidence is not None:
        most = max(_LEAST_PREDICTED, height * width // _PIXELS_PER_PREDICTED)
        limits = limits._replace(candidates=_PREDICTED_CANDIDATES_EACH * most, detections=most)
    least = confidence and confidence * decoder.least_share(decoding)
    passes = math.ceil(count * height * width / (_GPU_PIXELS_PER_PASS if images.is_cuda else _CPU_PIXELS_PER_PASS))
    parts, totals = [], []
    for number, part in enumerate(images.chunk(passes)):
        pixels = part.permute(0, 3, 1, 2) / 255
        with torch.autocast("cuda" if images.is_cuda else "cpu", torch.float16, half, cache_enabled=False):
            kept = features(number, pixels)
            outputs = model.forward_from(pixels, kept) if kept else model(pixels)
        totals.append(outputs.sum((1, 2)))
        parts.append(_best_candidates(decoder, outputs, limits.candidates, least))
    longest = max(part.scores.shape[1] for part in parts)
    candidates = Candidates._make(
        torch.cat([F.pad(each, (0, longest - each.shape[-1])) for each in field], -2)
        for field in zip(*parts, strict=True)
    )
    boxes, scores, labels, _ = decoder.select(
        candidates, decoding, limits.detections, one_class, confidence is None
    )
    scores = scores * (scores >= (confidence or 0))
    scores = torch.where(torch.cat(totals).isfinite()[:, None], scores, torch.nan)
    return torch.stack([*boxes, scores, labels], -1)


class SplitDetector:
    """Runs `detect` on a whole split, in equal blocks. It is built in its lane, alone, and called there."""

    def __init__(
        self,
        fuse: Callable[[], Detector],
        decoding: DecodingValues,
        images: ImageSource,
        lane: Lane,
        *,
        shape: str = "square",
        half: bool = False,
        graphs: bool = False,
        keeps_features: bool = False,
    ) -> None:
        self._kept = KeptFeatures[tuple[ImageSource, int, int]]() if keeps_features else None
        self._block = images, 0
        self._lane, self._decoding, self._half = lane, decoding, half
        self._limits = limits_for(images.decoded.annotations)
        self._blocks = images.even_blocks()
        self._buffer = images.buffer(len(self._blocks[0]))
        height, width = covering_size(images.decoded, shape)
        self._pixels = self._buffer[:, :height, :width]
        self._fuse = lane.captured(fuse) if graphs else fuse
        self._model = self._fuse()
        work = partial(self._detect_block, half)
        captured = graphs and self._limits.detections <= _MOST_CAPTURED_DETECTIONS
        self._detect = lane.captured(work) if captured else work

    def __call__(self, images: ImageSource) -> Tensor:
        """Detect in every image, and return the result on the host.

        If fp16 overflows, it is done again in fp32.
        """
        self._model = self._fuse()
        found = self._each_block(images, self._detect)
        if self._half and not found.isfinite().all():
            return self._each_block(images, partial(self._detect_block, False))
        return found

    def _detect_block(self, half: bool) -> Tensor:
        return detect(
            self._model, self._pixels, self._decoding, half=half, limits=self._limits, features=self._features
        )

    def _features(self, part: int, pixels: Tensor) -> Features:
        if not self._kept:
            return []
        return self._kept.get((*self._block, part), partial(self._model.frozen_features, pixels))

    def _each_block(self, images: ImageSource, detect_block: Callable[[], Tensor]) -> Tensor:
        found = []
        for number, _ in enumerate(images.fill(self._buffer, self._blocks, self._lane)):
            self._block = images, number
            found.append(detect_block()[: len(self._blocks[number])].clone())
        return torch.cat(found).cpu()


def in_original_pixels(
    found: Tensor, sizes: NDArray[np.int64], original_sizes: NDArray[np.int64], confidence: float = MIN_SCORE
) -> NDArray[np.float64]:
    """Turn what `detect` found into rows of image index, left, top, width, height, score and label."""
    places = found.numpy()
    if not np.isfinite(places).all():
        raise AroError("The model's outputs are not finite. Its training diverged, or the device is faulty.")
    image, place = np.nonzero(places[..., 4] >= confidence)
    rows = places[image, place].astype(np.float64)
    original = original_sizes[image]
    scale = original / sizes[image]
    low = np.clip((rows[:, :2] - rows[:, 2:4] / 2) * scale, 0, original)
    high = np.clip((rows[:, :2] + rows[:, 2:4] / 2) * scale, 0, original)
    return np.column_stack([image, low, high - low, rows[:, 4:]])[(high > low).all(1)]
