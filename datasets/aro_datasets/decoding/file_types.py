"""The types of image and video file: those that we read, and the names of those that we do not."""

import re
from contextlib import suppress
from pathlib import Path, PurePath


def _suffixes(words: str) -> frozenset[str]:
    return frozenset(f".{word}" for word in words.split())


COMMON_IMAGE_SUFFIXES = _suffixes("jpg jpeg jfif png bmp webp tif tiff")
IMAGE_SUFFIXES = COMMON_IMAGE_SUFFIXES | _suffixes(
    "jpe jif mpo apng dib avif avifs gif jp2 j2k j2c jpc jpf jpx "
    "pbm pgm ppm pnm pam pfm hdr ras sr tga pcx dcx qoi sgi rgb rgba bw dds psd ico icns xbm xpm"
)
VIDEO_SUFFIXES = _suffixes(
    "mp4 m4v mov qt avi divx mkv webm mpg mpeg m1v m2v vob wmv asf mts m2ts m2t ts flv f4v 3gp 3g2 mxf "
    "ogv dv rm rmvb y4m mjpeg mjpg h264 264 h265 265 hevc ivf"
)
RAW_SUFFIXES = _suffixes("dng cr2 cr3 crw nef nrw arw srf sr2 orf rw2 raf pef srw gpr 3fr iiq x3f raw")

_OTHER_TYPES = (
    ("a HEIC image", _suffixes("heic heif hif"), rb"....ftyp(hei[cxms]|hev[cx])"),
    ("a camera's raw image", RAW_SUFFIXES, rb"....ftypcrx |FUJIFILMCCD|IIR[OS]|IIU\0"),
    ("a JPEG XL image", _suffixes("jxl"), rb"\xff\x0a|\0\0\0\x0cJXL "),
    ("a JPEG XR image", _suffixes("jxr wdp"), rb"II\xbc\x01"),
    ("a JPEG-LS image", _suffixes("jls"), rb"\xff\xd8.*\xff\xf7\0[\x0b\x11]"),
    ("a JPEG of more than 8 bits", _suffixes(""), rb"\xff\xd8.*\xff[\xc0-\xc3]\0[\x0b\x11][\x09-\x10]"),
    ("an OpenEXR image", _suffixes("exr"), rb"v/1\x01"),
    ("a DICOM image", _suffixes("dcm dicom"), rb".{128}DICM"),
    ("a FITS image", _suffixes("fits fts"), rb"SIMPLE  ="),
    ("a GIMP image", _suffixes("xcf"), rb"gimp xcf"),
    ("a vector drawing", _suffixes("svg svgz eps wmf emf"), rb"<svg"),
    ("a microscope's own image", _suffixes("czi nd2 lif"), rb"ZISRAWFILE"),
    ("a camera's raw video", _suffixes("braw r3d cine aris ddf"), rb"....RED[12]"),
)
UNREADABLE_SUFFIXES = frozenset[str]().union(*(suffixes for _, suffixes, _ in _OTHER_TYPES))
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | UNREADABLE_SUFFIXES

HEAD_BYTES = 512
"""How much of a file tells its type."""
TIFF_STARTS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|....ftyp(avi[fs]|mif1)|\0\0\0\x0cjP  "
    rb"|\xff\x4f\xff\x51|BM....\0\0\0\0|P[56]\s+\d+\s+\d+\s+\d+\s|qoif|8BPS",
    re.DOTALL,
)
_VIDEO_START = re.compile(
    rb"....ftyp(?!M4[ABP])|RIFF....AVI |\x1a\x45\xdf\xa3|\0\0\x01[\xb3\xba]|FLV\x01|YUV4MPEG2|DHAV"
    rb"|(....)?G[\x40-\x5f].[\x10-\x3f].{184}(....)?G.{187}(....)?G",
    re.DOTALL,
)


def unreadable_type(head: bytes, name: str) -> str | None:
    """Names a type that we do not read, such as "a HEIC image". The content counts before the name."""
    by_content = (kind for kind, _, start in _OTHER_TYPES if re.match(start, head, re.DOTALL))
    by_name = (kind for kind, suffixes, _ in _OTHER_TYPES if PurePath(name).suffix.lower() in suffixes)
    return next(by_content, None) or next(by_name, None)


def read_head(path: Path) -> bytes | None:
    """Reads the bytes that tell a file's type. Returns None if it cannot be read."""
    with suppress(OSError):
        if path.is_file():  # Opening a pipe would wait for ever.
            with path.open("rb") as file:
                return file.read(HEAD_BYTES)
    return None


def is_sidecar(file: Path) -> bool:
    """Whether a `.hdr` file describes another raster, as in ENVI, ESRI and Analyze, and is no Radiance image."""
    head = read_head(file) if file.suffix.lower() == ".hdr" else None
    return head is not None and not (head.startswith(b"#?") or starts_as_image(head))


def starts_as_image(head: bytes) -> bool:
    return bool(_IMAGE_START.match(head) or unreadable_type(head, ""))


def starts_as_video(head: bytes) -> bool:
    return bool(_VIDEO_START.match(head)) and not starts_as_image(head)
