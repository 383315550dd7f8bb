"""Which values become black and white, in images whose samples are not unsigned bytes ("deep" images)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

Samples = NDArray[Any]
"""Rows of grey values or of RGB, in the file's own type."""
SampleRange = tuple[float, float]

FULL_16_BITS = 0.0, 65535.0
_USUAL_TOPS = 1.0, 255.0, 1023.0, 4095.0, 16383.0, 65535.0
_FILL_VALUES = np.array([0, 65535, 32767, -32767, -32768, -999, -9999, -99999, 2**31, -(2**31), 2**32], np.float32)
"""What cameras and mapping programs write where they have no measurement."""
_LARGEST = 1e30
_MEASURED_PIXELS = 1 << 20
_MARGIN = 1 / 8
_FEW_LEVELS = 8
_NOTHING = math.inf, -math.inf


class Extremes(NamedTuple):
    """An image's lowest and highest values, from the most trusted measure to the least."""

    of_scene: SampleRange
    """Without fill values, and without specks such as hot pixels."""
    with_fill: SampleRange
    with_specks: SampleRange


def deep_extremes(samples: Samples) -> Extremes | None:
    """Measures a deep image. Returns None for an 8-bit one."""
    return None if samples.dtype == np.uint8 else extremes_of(samples)


def extremes_of(samples: Samples) -> Extremes:
    step = math.ceil(math.sqrt(samples.shape[0] * samples.shape[1] / _MEASURED_PIXELS))
    with np.errstate(over="ignore"):
        values = samples[::step, ::step].astype(np.float32)
    values[~(np.abs(values) < _LARGEST)] = -_LARGEST
    smooth = cv2.medianBlur(values, 5)
    if min(smooth.shape[:2]) > 4:
        smooth = smooth[2:-2, 2:-2]  # At the edge, the filter repeats a bad row until it wins.
    is_fill = np.isin(smooth, _FILL_VALUES) | (smooth <= -_LARGEST)
    near_fill = cv2.dilate(is_fill.view(np.uint8), np.ones((5, 5), np.uint8))  # There a speck can be the median.
    return Extremes(_ends(smooth[near_fill == 0]), _ends(smooth), _ends(values))


def _ends(values: Samples) -> SampleRange:
    values = values[values > -_LARGEST]
    return (float(values.min()), float(values.max())) if values.size else _NOTHING


def shared_range(images: Sequence[Extremes]) -> SampleRange | None:
    """Chooses one range for the images: a usual bit depth's if they fill enough of it, or else their own."""
    if not images:
        return None
    measures = [_ends_of_most(ends) for ends in zip(*images, strict=True)]
    low, high = next((ends for ends in measures if ends[0] < ends[1]), measures[-1])
    if low > high:
        return FULL_16_BITS
    span, with_highlights = high - low, max(high, measures[1][1])
    if low >= 0 and _USUAL_TOPS[-2] < with_highlights <= FULL_16_BITS[1] and span >= FULL_16_BITS[1] / 8:
        return FULL_16_BITS
    top = next((top for top in _USUAL_TOPS if high <= top), None)
    if top and low >= 0 and (span >= top / 4 or not span):
        return 0.0, top
    margin = span * _MARGIN or abs(low)
    return low - margin, high + margin


def _ends_of_most(ranges: Sequence[SampleRange]) -> SampleRange:
    """Spans the ranges, less one in a hundred at each end, which may be a camera's glitch."""
    lows, highs = zip(*([ends for ends in ranges if ends != _NOTHING] or [_NOTHING]), strict=True)
    odd = len(lows) // 100
    return sorted(lows)[odd], sorted(highs)[-1 - odd]


def to_8_bits(samples: Samples, sample_range: SampleRange) -> NDArray[np.uint8]:
    """Cuts the range into 256 equal steps. NaN is black."""
    low, high = sample_range
    with np.errstate(over="ignore"):
        levels = np.subtract(samples, low, dtype=np.result_type(samples.dtype, np.float32))
        levels *= 256 / (high - low)
    return np.asarray(np.fmin(np.fmax(levels, 0, out=levels), 255, out=levels), np.uint8)


def flattens(sample_range: SampleRange, values: SampleRange) -> bool:
    """Whether `values`, which differ, get only a few grey levels."""
    darkest, brightest = to_8_bits(np.array(values), sample_range).tolist()
    return values[0] < values[1] and brightest - darkest < _FEW_LEVELS


def in_words(sample_range: SampleRange) -> str:
    return "{:g} is black and {:g} is white".format(*sample_range)
