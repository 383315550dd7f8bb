"""Whether a video file's own structure is whole. Decoders do not report a cut or a hole in these."""

import mmap
import struct
import uuid
from pathlib import Path

_EBML = b"\x1a\x45\xdf\xa3"
_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_ASF_HEADER = uuid.UUID("75B22630-668E-11CF-A6D9-00AA0062CE6C").bytes_le
_ASF_PROPERTIES = uuid.UUID("8CABDCA1-A947-11CF-8EE4-00C00C205365").bytes_le
_FLV_TAGS = (8, 9, 18)
_TS_SYNC = b"G"


def is_broken(path: Path) -> bool:
    """Whether a Matroska, FLV, ASF or transport stream file is cut or has a hole. False for other kinds."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:4] == _EBML:
            return _broken_matroska(data)
        if data[:3] == b"FLV":
            return _broken_flv(data)
        if data[:16] == _ASF_HEADER and (place := data.find(_ASF_PROPERTIES)) > 0:
            is_broadcast = data[place + 88] & 1  # Its size means nothing.
            return not is_broadcast and int.from_bytes(data[place + 40 : place + 48], "little") > len(data)
        for first, size in ((0, 188), (4, 192)):  # A transport stream, and a camcorder's kind of it.
            if data[first : 4 * size : size] == 4 * _TS_SYNC:
                return bool(len(data) % size or data[first::size].strip(_TS_SYNC))
    return False


def ends_inside_a_box(path: Path) -> bool:
    """Whether an MP4 file is cut. It is a row of boxes, each of which begins with its size."""
    place, length = 0, path.stat().st_size
    with path.open("rb") as file:
        while place < length:
            file.seek(place)
            size, kind, long_size = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
            if (size := long_size if size == 1 else size) < 8 or not kind.isalnum():
                return False  # It runs to the end, or is a camera's own trailer.
            place += size
    return place > length


def _broken_matroska(data: mmap.mmap) -> bool:
    """Follows the elements. Each is an ID, a size and its content; leading zeros give the first two's lengths."""
    place, end = 0, len(data)
    while place < end:
        size_place = place + 9 - data[place].bit_length()
        if not data[place] or size_place >= end or not data[size_place]:
            return True
        name, length = data[place:size_place], 9 - data[size_place].bit_length()
        place, unknown = size_place + length, (1 << 7 * length) - 1
        size = int.from_bytes(data[size_place:place]) & unknown
        if size != unknown and place + size > end:
            return True
        if name == _SEGMENT and size != unknown:
            end = place + size
        if name not in (_SEGMENT, _CLUSTER):
            place += size
    return place > end


def _broken_flv(data: mmap.mmap) -> bool:
    """Follows the tags. Each is 11 bytes with its kind and size, its content, and its size again."""
    place = int.from_bytes(data[5:9]) + 4
    while place < len(data) and data[place] & 31 in _FLV_TAGS:
        place += 15 + int.from_bytes(data[place + 1 : place + 4])
    return place != len(data)
