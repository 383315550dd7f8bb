"""Boxes, heat maps and contact sheets."""

import colorsys
from collections.abc import Sequence
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from aro_datasets.enhancement import Image
from aro_datasets.images import letterbox

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_GOLDEN_RATIO = 0.618034
_TILE = 320


def with_boxes(image: Image, boxes: NDArray[np.float64], classes: Sequence[str], scores: bool = True) -> Image:
    """Draws boxes on a copy. `boxes` has rows of left, top, width, height, score and label, best first."""
    image, line = image.copy(), max(1, round(max(image.shape) / 500))
    for left, top, width, height, score, label in boxes[::-1]:
        colour = [255 * part for part in colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.6, 1)]
        cv2.rectangle(
            image, (round(left), round(top)), (round(left + width), round(top + height)), colour, line + 1
        )
        _caption(image, classes[int(label)] + f" {score:.2f}" * scores, round(left), round(top), colour, line)
    return image


def with_heat(image: Image, heat: NDArray[np.float32]) -> Image:
    """Blends a heat map, with values from 0 to 1, over a copy."""
    levels = cv2.resize((heat * 255).astype(np.uint8), image.shape[1::-1])
    colours = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)
    return cast(Image, cv2.addWeighted(image, 0.5, colours, 0.5, 0))


def tile(image: Image, caption: str) -> Image:
    """Makes a captioned square for a contact sheet."""
    square = letterbox(image, _TILE, _TILE, "none")[0]
    _caption(square, caption, 0, 0, (255, 255, 255), 1)
    return square


def _caption(image: Image, text: str, left: int, bottom: int, colour: Sequence[float], line: int) -> None:
    """Writes text on a filled box, moved as far as it must be to lie within the image."""
    (width, height), descent = cv2.getTextSize(text, _FONT, 0.45 * line, line)
    left, bottom = max(0, min(left, image.shape[1] - width)), max(bottom, height + descent)
    cv2.rectangle(image, (left, bottom - height - descent), (left + width, bottom), colour, cv2.FILLED)
    cv2.putText(image, text, (left, bottom - descent), _FONT, 0.45 * line, (0, 0, 0), line, cv2.LINE_AA)
