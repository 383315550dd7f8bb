"""The WBi-YOLOSF paper's underwater enhancement. Images are RGB, uint8."""

from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

Image = NDArray[np.uint8]

_LEVELS = np.arange(256.0)
_FULL = 0, 255
_THETA = 0.6
_LEAST_SLOPE = 0.5
_TAILS = 0.002, 0.998
_MOST_GAIN = 3.0
"""Of any one step. A channel that the water has emptied holds only noise to amplify."""


def enhance(image: Image, method: str = "underwater") -> Image:
    """Applies the `method`, which is a value of the `enhance` hyperparameter."""
    return image if method == "none" else correct_colour(correct_gamma(balance_white(image)))


def balance_white(image: Image) -> Image:
    """Scales the channels to a common mean: the grey world method (eq. 1)."""
    means = _means(image)
    return _mapped(image, _LEVELS[:, None] * np.minimum(means.mean() / means, _MOST_GAIN))


def printed_gamma_curve(mean: float) -> NDArray[np.float64]:
    """Maps each level by eqs. 2-5 as they are printed, for an image with that mean level."""
    coefficient = 1 - _THETA * min(mean, 255 - mean) / 255
    return 255 * (_LEVELS / 255) ** (1 / np.maximum(1 + coefficient * np.cos(np.pi * _LEVELS / 255), 1e-9))


def gamma_curve(mean: float) -> NDArray[np.float64]:
    """Returns the printed curve with a floor on its slope. Without one it erases or reverses the midtones."""
    rise = np.maximum(np.diff(printed_gamma_curve(mean)), _LEAST_SLOPE).cumsum()
    return np.append(0, 255 * rise / rise[-1])


def correct_gamma(image: Image) -> Image:
    return _mapped(image, gamma_curve(_means(image).mean())[:, None])


def correct_colour(image: Image) -> Image:
    """Balances towards blue, stretches each channel, and stretches in HSI (unsupervised colour correction)."""
    means = _means(image)
    balanced = _mapped(image, _LEVELS[:, None] * np.clip(means[2] / means, 1 / _MOST_GAIN, _MOST_GAIN))
    return stretch_saturation_and_intensity(stretch_channels(balanced))


def stretch_channels(image: Image) -> Image:
    """Stretches red upward only, green both ways, and blue downward only."""
    red, green, blue = (_tails(image, channel) for channel in range(3))
    curves = [_stretch(_LEVELS, *spans) for spans in ((red, (red[0], 255)), (green, _FULL), (blue, (0, blue[1])))]
    return _mapped(image, np.stack(curves, 1))


def stretch_saturation_and_intensity(image: Image) -> Image:
    """Stretches both and keeps the hue, which in HSI is the direction of a colour's offset from grey."""
    channels = [channel.astype(np.float32) for channel in cv2.split(image)]
    intensity = (channels[0] + channels[1] + channels[2]) / 3
    chroma = intensity - np.minimum(np.minimum(channels[0], channels[1]), channels[2])
    saturation = 255 * chroma / np.maximum(intensity, 1e-6)
    new_intensity, new_saturation = (
        _stretch(plane, _tails(_levels(plane)), _FULL) for plane in (intensity, saturation)
    )
    gain = new_intensity * new_saturation / 255 / np.maximum(chroma, 1e-6)
    return _levels(cv2.merge([new_intensity + (channel - intensity) * gain for channel in channels]))


def clahe(image: Image) -> Image:
    """Applies CLAHE to Lab's lightness. The paper compares its method with this."""
    lab = cv2.cvtColor(image, cv2.COLOR_RGB2LAB)
    lab[..., 0] = cv2.createCLAHE(2.0, (8, 8)).apply(lab[..., 0].copy())
    return cast(Image, cv2.cvtColor(lab, cv2.COLOR_LAB2RGB))


def _means(image: Image) -> NDArray[np.float64]:
    """Returns each channel's mean, raised to at least 1, since red can be absent at depth."""
    return np.maximum(cv2.mean(image)[:3], 1.0)


def _tails(image: Image, channel: int = 0) -> tuple[float, float]:
    shares = cv2.calcHist([image], [channel], None, [256], [0, 256]).ravel().cumsum(dtype=np.float64)
    low, high = np.searchsorted(shares / shares[-1], _TAILS)
    return float(low), float(high)


def _stretch(
    values: NDArray[np.floating], source: tuple[float, float], target: tuple[float, float]
) -> NDArray[np.floating]:
    """Maps values linearly from the source's span to the target's, or as far towards it as the gain may go."""
    spread, room = source[1] - source[0], target[1] - target[0]
    if spread in (0, room):
        return values
    gain = min(room / spread, _MOST_GAIN)
    low = source[0] + (target[0] - source[0]) * (gain - 1) / (room / spread - 1)
    return (low + (values - source[0]) * gain).clip(*target)


def _mapped(image: Image, curves: NDArray[np.floating]) -> Image:
    return cast(Image, cv2.LUT(image, _levels(curves)[None]))


def _levels(values: NDArray[np.floating | np.integer]) -> Image:
    return cast(Image, np.rint(values).clip(0, 255).astype(np.uint8))
