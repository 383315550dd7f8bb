"""No-reference quality of underwater images. Published variants differ; docs/enhancement.md names ours."""

import cv2
import numpy as np
from numpy.typing import NDArray

from aro_datasets.enhancement import Image

_BLOCK = 8
_LUMA = (0.299, 0.587, 0.114)


def uiqm(image: Image) -> float:
    """The underwater image quality measure: a weighted sum of the three below."""
    return 0.0282 * colourfulness(image) + 0.2953 * sharpness(image) + 3.5753 * contrast(image)


def colourfulness(image: Image) -> float:
    """UICM: the spread of the opponent colours, less their trimmed mean."""
    red, green, blue = image.reshape(-1, 3).T.astype(np.float32)
    opponents = np.sort([red - green, (red + green) / 2 - blue], 1)
    tenth = len(red) // 10
    means = opponents[:, tenth : len(red) - tenth].mean(1)
    variances = np.square(opponents - means[:, None]).mean(1)
    return float(-0.0268 * np.hypot(*means) + 0.1586 * np.sqrt(variances.sum()))


def sharpness(image: Image) -> float:
    """UISM: the block log-contrast of each channel, weighted by its own Sobel magnitude."""
    total = 0.0
    for luma, channel in zip(_LUMA, cv2.split(image), strict=True):
        edges = np.hypot(cv2.Sobel(channel, cv2.CV_32F, 1, 0), cv2.Sobel(channel, cv2.CV_32F, 0, 1))
        low, high = _block_extremes(edges * channel)
        total += luma * 2 * float(np.log(high[low > 0] / low[low > 0]).sum()) / low.size
    return total


def contrast(image: Image) -> float:
    """UIConM: the block mean of -c ln c, with Michelson's contrast c over all channels."""
    low, high = _block_extremes(image.astype(np.float32))
    michelson = ((high - low) / np.maximum(high + low, 1))[high > low]
    return float(-(michelson * np.log(michelson)).sum() / low.size)


def uciqe(image: Image) -> float:
    """UCIQE, in CIELAB divided by 100. Saturation is chroma's share of the colour's distance from black."""
    lightness, a, b = cv2.cvtColor(image.astype(np.float32) / 255, cv2.COLOR_RGB2LAB).reshape(-1, 3).T / 100
    chroma = np.hypot(a, b)
    dark, light = np.percentile(lightness, [1, 99])
    saturation = chroma / np.maximum(np.hypot(chroma, lightness), 1e-6)
    return float(0.4680 * chroma.std() + 0.2745 * (light - dark) + 0.2576 * saturation.mean())


def _block_extremes(values: NDArray[np.floating]) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
    """Returns each whole block's lowest and highest value. An image thinner than a block has thinner blocks."""
    height, width = (min(_BLOCK, side) for side in values.shape[:2])
    rows, columns = values.shape[0] // height, values.shape[1] // width
    blocks = values[: rows * height, : columns * width].reshape(rows, height, columns, -1)
    return blocks.min(1).min(-1), blocks.max(1).max(-1)
