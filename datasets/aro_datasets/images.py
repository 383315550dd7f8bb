"""Image decoding, and work on many images at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from aro_datasets.decoding.decoders import read_samples
from aro_datasets.decoding.sample_ranges import SampleRange, Samples, extremes_of, shared_range, to_8_bits
from aro_datasets.enhancement import enhance
from aro_datasets.host.machine import cores, limit_thread_pools

GREY = 114
"""Fills whatever no image covers."""

limit_thread_pools()


def decode(data: bytes, name: str, sample_range: SampleRange | None = None) -> NDArray[np.uint8]:
    """Decodes a file's bytes to 8-bit RGB, turned upright as the EXIF tag says.

    Without a range, 16-bit samples keep their top byte, which is what shards and weights that record none mean.
    """
    return as_rgb(read_samples(data, name, top_byte=sample_range is None), sample_range)


def as_rgb(samples: Samples, sample_range: SampleRange | None) -> NDArray[np.uint8]:
    """Makes 8-bit RGB of samples. Those that are not unsigned bytes are scaled by `sample_range`, or their own."""
    if samples.dtype != np.uint8:
        sample_range = sample_range or shared_range([extremes_of(samples)])
        assert sample_range
        samples = to_8_bits(samples, sample_range)
    if samples.ndim == 2:
        samples = cv2.cvtColor(samples, cv2.COLOR_GRAY2RGB)
    return np.ascontiguousarray(samples)


def letterbox(
    pixels: NDArray[np.uint8], imgsz: int, multiple: int, enhancement: str
) -> tuple[NDArray[np.uint8], tuple[int, int]]:
    """Scales the long side to `imgsz`, enhances, and pads right and bottom to a `multiple`.

    Returns the image, and its width and height without the padding.
    """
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


def in_parallel[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], ahead: int = 0
) -> Iterator[Result]:
    """Maps in order on every core, or on `ahead` threads. Unlike `Executor.map` it reads little ahead."""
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
