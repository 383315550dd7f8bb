"""A file's samples, from whichever of OpenCV and Pillow reads its type correctly."""

import io
import math
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from aro_datasets.decoding.deep_tiff import deep_directory, deep_samples
from aro_datasets.decoding.file_types import HEAD_BYTES, RAW_SUFFIXES, TIFF_STARTS, unreadable_type
from aro_datasets.decoding.jpeg_ending import JPEG_START, lacks_only_its_end, with_end_marker
from aro_datasets.decoding.sample_ranges import Samples
from aro_datasets.errors import AroError
from aro_datasets.text import read_within

MAX_PIXELS, MAX_IMAGE_BYTES = 170_000_000, 1 << 30
_LEFT_TO_PILLOW = re.compile("BMP|DCX|DDS|DIB|GIF|ICNS|ICO|JPEG2000|PCX|PPM|PSD|QOI|SGI|SUN|TGA|TIFF|XBM|XPM")
"""Where OpenCV fails. Not EPS, for which Pillow starts another program."""
_PERHAPS_DEEP = re.compile(rb"\x89PNG.{20}\x10|\0\0\0\x0cjP  |\xff\x4f\xff\x51|P[23567fF]\s|#\?R", re.DOTALL)
"""16-bit PNG, JPEG 2000, the Netpbm family and Radiance."""
_FEW_LEVELS = re.compile(rb"P[56]((\s|#[^\n]*\n)+\d+){2}(\s|#[^\n]*\n)+(1?\d?\d|2[0-4]\d)\s")
"""A PGM or PPM file whose white is under 250."""
_FLOAT_STARTS = b"PF", b"Pf", b"#?"

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # We have a limit of our own.


def read_image_file(path: Path) -> bytes:
    """Reads a file's bytes, unless it is too large or a camera's raw image."""
    if path.suffix.lower() in RAW_SUFFIXES:  # Most are TIFF files, whose first page is a small preview.
        raise _unreadable(b"", str(path))
    return read_within(path, MAX_IMAGE_BYTES, "an image")


def may_be_deep(file: BinaryIO) -> bool:
    """Whether the header allows for samples other than unsigned bytes."""
    head = file.read(HEAD_BYTES)
    file.seek(0)
    return deep_directory(file) is not None if head.startswith(TIFF_STARTS) else bool(_PERHAPS_DEEP.match(head))


def has_16_bits(data: bytes) -> bool:
    return may_be_deep(io.BytesIO(data)) and read_samples(data, "An image").itemsize == 2


def read_samples(data: bytes, name: str, top_byte: bool = False) -> Samples:
    """Decodes an image, upright and without alpha. With `top_byte`, OpenCV makes 8 bits of whatever it can."""
    form, pixel_count = _header(data)
    if pixel_count > MAX_PIXELS:
        raise AroError(f"{name}: larger than the limit of {MAX_PIXELS // 10**6} megapixels. Cut it into tiles.")
    samples = None
    if form == "AVIF" or _FEW_LEVELS.match(data):  # OpenCV neither turns the one nor scales the other.
        samples = _by_pillow(data)
    elif top_byte and not data.startswith(_FLOAT_STARTS):
        samples = _by_opencv(data, cv2.IMREAD_COLOR_RGB)
    if samples is None and (samples := _at_full_depth(data, name, form)) is None:
        raise _unreadable(data, name)
    return samples


def frame_count(data: bytes) -> int:
    """Counts an animation's frames, or a TIFF file's pages of one size. Smaller pages are previews."""
    with suppress(Exception), Image.open(io.BytesIO(data)) as image:
        if image.format in ("GIF", "PNG", "WEBP", "AVIF", "TIFF") and getattr(image, "is_animated", False):
            size = image.size
            image.seek(1)
            return int(getattr(image, "n_frames", 1)) if image.size == size else 1
    return 1


def _at_full_depth(data: bytes, name: str, form: str) -> Samples | None:
    if data.startswith(JPEG_START):
        samples = _by_opencv(data, cv2.IMREAD_COLOR_RGB)
        if samples is None and lacks_only_its_end(data):
            return _by_opencv(with_end_marker(data), cv2.IMREAD_COLOR_RGB)
        return samples
    if data.startswith(TIFF_STARTS) and (tags := deep_directory(io.BytesIO(data))):
        try:
            if tags[Tag.ImageWidth] * tags[Tag.ImageLength] > MAX_PIXELS:
                raise ValueError(f"It has over {MAX_PIXELS // 10**6} megapixels")
            return deep_samples(data, tags)
        except (ValueError, KeyError, TypeError, cv2.error) as error:
            raise AroError(
                f"{name}: a TIFF file that is damaged, or whose samples aro cannot read ({error}). "
                "Save it again with 16-bit or 32-bit float samples, in one band or three."
            ) from error
    if data.startswith(b"P7"):  # Otherwise OpenCV swaps the colours of a PAM file without alpha.
        samples = _by_opencv(data, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
    elif not _PERHAPS_DEEP.match(data):
        samples = _by_opencv(data, cv2.IMREAD_COLOR_RGB)
    elif (samples := _by_opencv(data, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)) is not None and samples.ndim > 2:
        samples = samples[..., 2::-1] if samples.shape[2] > 2 else samples[..., 0]
    return _by_pillow(data) if samples is None and _LEFT_TO_PILLOW.fullmatch(form) else samples


def _header(data: bytes) -> tuple[str, float]:
    """Returns Pillow's name for the type, and the number of pixels. Both are empty if Pillow does not know it."""
    try:
        with Image.open(io.BytesIO(data)) as image:
            return image.format or "", image.width * image.height
    except Image.DecompressionBombError:
        return "", math.inf
    except Exception:
        return "", 0


def _by_opencv(data: bytes, flags: int) -> Samples | None:
    with suppress(cv2.error):
        return cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    return None


def _by_pillow(data: bytes) -> Samples | None:
    with suppress(Exception), Image.open(io.BytesIO(data)) as image:  # It fails in many ways.
        ImageOps.exif_transpose(image, in_place=True)
        return np.array(image if image.mode.startswith(("I", "F")) else image.convert("RGBA").convert("RGB"))
    return None


def _unreadable(data: bytes, name: str) -> AroError:
    if kind := unreadable_type(data[:HEAD_BYTES], name):
        return AroError(f"{name}: {kind}, which aro cannot read. Convert it to JPEG, PNG or TIFF.")
    return AroError(f"{name}: not a readable image. Replace or remove it.")
