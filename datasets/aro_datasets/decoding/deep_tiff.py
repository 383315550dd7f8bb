"""TIFF files whose samples are not unsigned bytes.

OpenCV misreads those with separate planes, with two bands or over four, or with half floats. It does read any
single band, so such a file is given to it under a new directory that describes one.
"""

import io
from contextlib import suppress
from typing import BinaryIO

import cv2
import numpy as np
from PIL import TiffTags
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as Directory

from aro_datasets.decoding.sample_ranges import Samples

_NO_DATA_TAG = 42113
_UNSIGNED, _FLOAT = 1, 3
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_NO_PREDICTOR, _DIFFERENCES = 1, 2
_SEPARATE_PLANES = 2
_TURNS = {2: (0, True), 3: (2, False), 4: (2, True), 5: (3, True), 6: (3, False), 7: (1, True), 8: (1, False)}
"""For each orientation: quarter turns to the left, and whether to mirror afterwards."""


def deep_directory(file: BinaryIO) -> Directory | None:
    """Returns the first page's tags, if it is a deep image in grey or RGB."""
    with suppress(Exception):  # The decoders have the last word on a damaged file.
        head = file.read(16)
        tags = Directory(head if b"+" in head[2:4] else head[:8])
        file.seek(tags.next)
        tags.load(file)
        is_deep = _first(tags, Tag.BitsPerSample) > 8 or _first(tags, Tag.SampleFormat) != _UNSIGNED
        if is_deep and _first(tags, Tag.PhotometricInterpretation) <= _RGB:
            return tags
    return None


def deep_samples(data: bytes, tags: Directory) -> Samples:
    """Decodes the first page, upright. Of three bands or more, the first three are RGB; of two, one is grey."""
    bands, colours = _first(tags, Tag.SamplesPerPixel), _first(tags, Tag.PhotometricInterpretation)
    used = 3 if bands >= 3 else 1
    bits = _first(tags, Tag.BitsPerSample)
    is_half = (bits, _first(tags, Tag.SampleFormat)) == (16, _FLOAT)
    if bands > 1 and _first(tags, Tag.PlanarConfiguration) == _SEPARATE_PLANES:
        planes = [_plane(data, tags, plane, bands, 1, is_half) for plane in range(used)]
        samples = _upright(np.dstack(planes), tags)
    elif not is_half and (bands == 1 or (bands in (3, 4) and colours == _RGB and bits > 8)):
        samples = np.atleast_3d(_decoded(data))[..., used - 1 :: -1]
    else:
        samples = _upright(_plane(data, tags, 0, 1, bands, is_half)[..., :used], tags)
    if (no_data := tags.get(_NO_DATA_TAG)) and (missing := samples == float(no_data)).any():
        samples = np.where(missing, np.float32("nan"), samples)
    if colours == _WHITE_IS_ZERO:
        samples = -samples if samples.dtype.kind == "f" else ~samples
    return samples if used == 3 else samples[..., 0]


def _first(tags: Directory, tag: int) -> int:
    """Returns a tag's first value, or 1, which is the default of every tag that is asked for."""
    return int(np.ravel(tags.get(tag, 1))[0])


def _decoded(data: bytes) -> Samples:
    if (samples := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)) is None:
        raise ValueError("OpenCV cannot read it")
    return samples


def _plane(data: bytes, tags: Directory, plane: int, planes: int, bands: int, is_half: bool) -> Samples:
    """Decodes one plane to (height, width, bands). Interleaved bands are read as one wider grey image."""
    width, predictor = tags[Tag.ImageWidth], _first(tags, Tag.Predictor)
    if predictor > _DIFFERENCES and (bands > 1 or is_half):
        raise ValueError("The floating-point predictor depends on the layout")
    grey = Directory(prefix=tags.prefix)
    for tag in (Tag.ImageLength, Tag.BitsPerSample, Tag.Compression, Tag.RowsPerStrip, Tag.TileLength):
        if tag in tags:
            grey[tag] = _first(tags, tag)
    grey[Tag.ImageWidth], grey[Tag.PhotometricInterpretation] = width * bands, _BLACK_IS_ZERO
    grey[Tag.SampleFormat] = _UNSIGNED if is_half else _first(tags, Tag.SampleFormat)
    grey[Tag.Predictor] = predictor if bands == 1 else _NO_PREDICTOR
    places, lengths = Tag.StripOffsets, Tag.StripByteCounts
    if Tag.TileWidth in tags:
        places, lengths = Tag.TileOffsets, Tag.TileByteCounts
        grey[Tag.TileWidth] = tags[Tag.TileWidth] * bands
    for tag in (places, lengths):
        grey.tagtype[tag] = TiffTags.LONG
        grey[tag] = tuple(np.reshape(tags[tag], (planes, -1))[plane].tolist())
    if places == Tag.TileOffsets:  # Pillow moves the places of strips past the directory, but not those of tiles.
        shift = len(_header(grey))
        grey[places] = tuple((np.ravel(grey[places]) + shift).tolist())
    samples = _decoded(_header(grey) + data).reshape(-1, width, bands)
    if bands > 1 and predictor == _DIFFERENCES:
        step, whole = tags.get(Tag.TileWidth, width), samples.view(f"u{samples.itemsize}")
        for left in range(0, width, step):
            whole[:, left : left + step] = whole[:, left : left + step].cumsum(1, whole.dtype)
    return samples.view(np.float16) if is_half else samples


def _header(tags: Directory) -> bytes:
    file = io.BytesIO()
    tags.save(file)
    return file.getvalue()


def _upright(samples: Samples, tags: Directory) -> Samples:
    turns, mirrored = _TURNS.get(_first(tags, Tag.Orientation), (0, False))
    return np.rot90(samples, turns)[:, :: -1 if mirrored else 1]
