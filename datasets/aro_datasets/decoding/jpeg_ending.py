"""Tells a JPEG that lacks only its end marker from one that is cut short. Decoders give pixels for both."""

import io
import re
from collections.abc import Iterator

from PIL import Image

JPEG_START, _END = b"\xff\xd8", b"\xff\xd9"
_MARKER = re.compile(rb"\xff([^\x00\xff\xd0-\xd8])")
_SCAN, _COEFFICIENTS = b"\xda", 64
_FILLERS = [
    b"".join(noise * 64 + bytes([0xFF, restart]) for restart in range(0xD0, 0xD8))
    for noise in (b"\x5a\x93\x27", b"\xc6\x1d\xb1")
]
"""With restart markers, because a file may be cut just before one."""


def with_end_marker(data: bytes) -> bytes:
    return data.removesuffix(_END) + _END


def lacks_only_its_end(data: bytes) -> bool:
    """Whether every scan has begun, and nothing that might follow the data can change a pixel."""
    data = data.removesuffix(b"\xff")
    try:
        with Image.open(io.BytesIO(data + _END)) as image:
            if len(set(_finished_coefficients(data))) < _COEFFICIENTS * len(image.getbands()):
                return False
            pixels = image.tobytes()
        return all(Image.open(io.BytesIO(data + filler + _END)).tobytes() == pixels for filler in _FILLERS)
    except Exception:  # Pillow fails in many ways.
        return False


def _finished_coefficients(data: bytes) -> Iterator[tuple[int, int]]:
    """Yields each component and coefficient whose last bit a scan's header promises."""
    place = 0
    while marker := _MARKER.search(data, place):
        start = marker.end()
        place = start + int.from_bytes(data[start : start + 2])
        if marker[1] == _SCAN:
            *components, first, last, bits = data[start + 3 : place]
            if not bits & 0x0F:
                yield from ((each, index) for each in components[::2] for index in range(first, last + 1))
