"""Small grey copies of images, for finding those that look alike."""

import cv2
import numpy as np
from numpy.typing import NDArray


def thumbnail(pixels: NDArray[np.uint8]) -> bytes:
    return cv2.resize(pixels, (16, 16)).tobytes()
