"""Small copies of images, and the search for those that look alike.

Two thumbnails are compared by their distance, which is the mean difference of their pixels, or by the correlation
of their patterns. A pattern is a thumbnail's low frequencies scaled to one length, so it does not depend on
brightness or contrast.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import cv2
import numpy as np
import scipy.fft
from numpy.typing import NDArray

Indices = NDArray[np.intp]
Floats = NDArray[np.float64]

_SIDE = 16
_FREQUENCIES = 12
_PATTERN_LENGTH = 1024
"""A pattern's values are whole, so that float32 multiplies them exactly on every machine."""
_PAIRS_A_PASS = 1 << 24
"""The comparisons that one search may take."""
_SMALLEST_BLOCK = 256
_IMAGES_AT_ONCE = 4096
"""Bounds the memory."""


def thumbnail(pixels: NDArray[np.uint8]) -> bytes:
    """Shrinks an RGB image to 16 x 16, and returns its bytes."""
    # Averaging every pixel would take a third as long as decoding them.
    side = _SIDE * (8 if pixels.shape[0] > 16 * _SIDE else 4)
    return cv2.resize(cv2.resize(pixels, (side, side)), (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).tobytes()


class Matches(NamedTuple):
    """Images, each with the one that is most like it."""

    image: Indices
    other: Indices
    correlation: Floats


class Thumbnails:
    """Compares images, which are known by their index."""

    def __init__(self, thumbnails: Iterable[bytes]) -> None:
        self._pixels = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, _SIDE * _SIDE * 3)
        parts = [_patterns(self._pixels[rows]) for rows in _slices(len(self._pixels))]
        # A mirror keeps the even horizontal frequencies, and turns the sign of the odd ones.
        self._even, self._odd = (np.concatenate(each) for each in zip(*parts, strict=True))

    def __len__(self) -> int:
        return len(self._pixels)

    def distances(self, first: Indices, second: Indices) -> Floats:
        """Returns the mean difference between the two images of each pair, in grey levels."""
        found = np.empty(len(first))
        for rows in _slices(len(first)):
            found[rows] = cv2.absdiff(self._pixels[first[rows]], self._pixels[second[rows]]).mean(1)
        return found

    def correlations(self, first: Indices, second: Indices) -> Floats:
        """Returns the correlation of each pair's patterns, mirrored if that fits better."""
        even, odd = ((each[first] * each[second]).sum(1, np.float64) for each in (self._even, self._odd))
        return np.asarray((even + np.abs(odd)) / _PATTERN_LENGTH**2)

    def best_matches(self, among: Indices, sets: Indices, seed: int) -> Matches:
        """Finds for each of `among` the image in another of the `sets` that correlates best, mirrored or not.

        Unless `is_exact`, an image is compared only with a block of similar ones, which depends on the `seed`.
        """
        found = []
        for block in self._blocks(among, np.random.default_rng(seed)):
            even, odd, own = self._even[block], self._odd[block], sets[block]
            products = even @ even.T
            products += np.abs(odd @ odd.T)
            products *= own[:, None] != own
            correlation = products.max(1).astype(float) / _PATTERN_LENGTH**2
            found.append(Matches(block, block[products.argmax(1)], correlation))
        return Matches(*map(np.concatenate, zip(*found, strict=True)))

    @staticmethod
    def is_exact(count: int) -> bool:
        """Whether `best_matches` compares every pair of so many images."""
        return count**2 <= _PAIRS_A_PASS

    def _blocks(self, among: Indices, random: np.random.Generator) -> Iterator[Indices]:
        """Halves the images along the line between two of them, until the parts are small."""
        most, pending = max(_SMALLEST_BLOCK, _PAIRS_A_PASS // len(among)), [among]
        while pending:
            part = pending.pop()
            if len(part) <= most:
                yield part
                continue
            patterns = self._even[part]
            first, second = patterns[random.integers(len(part), size=2)]
            pending += np.array_split(part[np.argsort(patterns @ (first - second), kind="stable")], 2)


def _slices(count: int) -> Iterator[slice]:
    return (slice(start, start + _IMAGES_AT_ONCE) for start in range(0, count, _IMAGES_AT_ONCE))


def _patterns(pixels: NDArray[np.uint8]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Returns each thumbnail's pattern in two parts: its even and its odd horizontal frequencies."""
    grey = cv2.cvtColor(pixels.reshape(len(pixels), -1, 3), cv2.COLOR_RGB2GRAY).reshape(-1, _SIDE, _SIDE)
    spectrum = scipy.fft.dctn(grey, axes=(1, 2), norm="ortho")[:, :_FREQUENCIES, :_FREQUENCIES]
    # Light from above, a horizon or black bars make unrelated images alike. They vary along one axis only.
    spectrum *= np.sqrt(np.indices((_FREQUENCIES, _FREQUENCIES)).prod(0))
    length = np.linalg.norm(spectrum, axis=(1, 2), keepdims=True)
    whole = np.rint(spectrum * _PATTERN_LENGTH / np.maximum(length, 1)).astype(np.float32)
    return whole[..., 0::2].reshape(len(pixels), -1), whole[..., 1::2].reshape(len(pixels), -1)
