"""Image decoding, and work on many images at once."""

import io
import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from aro_datasets.enhancement import enhance
from aro_datasets.errors import AroError
from aro_datasets.machine import cores, limit_thread_pools

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"})
MAX_PIXELS, MAX_IMAGE_BYTES = 170_000_000, 1 << 30
GREY = 114
"""Fills whatever no image covers."""

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # We have a limit of our own.
limit_thread_pools()

Item = TypeVar("Item")
Result = TypeVar("Result")


def decode(data: bytes, name: str) -> NDArray[np.uint8]:
    """RGB rows, turned upright as the EXIF tag says."""
    if _pixel_count(data) > MAX_PIXELS:
        raise AroError(f"{name}: larger than the limit of {MAX_PIXELS // 10**6} megapixels. Cut it into tiles.")
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise AroError(f"{name}: not a readable image. Replace or remove it.")
    return cast(NDArray[np.uint8], pixels)


def _pixel_count(data: bytes) -> float:
    """From the header alone. OpenCV has the last word on what is an image."""
    try:
        with Image.open(io.BytesIO(data)) as image:
            return image.width * image.height
    except Image.DecompressionBombError:
        return math.inf
    except Exception:
        return 0


def letterbox(
    pixels: NDArray[np.uint8], imgsz: int, multiple: int, enhancement: str
) -> tuple[NDArray[np.uint8], tuple[int, int]]:
    """Scale the long side to `imgsz`, enhance, and pad right and bottom to a `multiple`. The size is unpadded."""
    inner = enhance(scaled(pixels, imgsz), enhancement)
    height, width = inner.shape[:2]
    padded = cv2.copyMakeBorder(
        inner, 0, -height % multiple, 0, -width % multiple, cv2.BORDER_CONSTANT, value=[GREY] * 3
    )
    return cast(NDArray[np.uint8], padded), (width, height)


def scaled(pixels: NDArray[np.uint8], long_side: int) -> NDArray[np.uint8]:
    height, width = pixels.shape[:2]
    factor = long_side / max(height, width)
    size = max(1, round(width * factor)), max(1, round(height * factor))
    return cast(
        NDArray[np.uint8],
        cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if factor < 1 else cv2.INTER_LINEAR),
    )


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item], ahead: int = 0) -> Iterator[Result]:
    """`map` on every core, or on `ahead` threads. Unlike `Executor.map` it reads little ahead, to bound memory."""
    threads = ahead or cores()
    pool, pending = ThreadPoolExecutor(threads), deque[Future[Result]]()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= (ahead or 4 * threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
