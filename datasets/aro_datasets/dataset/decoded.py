"""A split decoded at one size: one file in the node cache, which every process on the machine maps.

The file holds the pixels, an index in MessagePack, and a CRC-32 of both.
"""

import hashlib
import shutil
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from aro_datasets.decoding.decoders import has_16_bits
from aro_datasets.decoding.sample_ranges import FULL_16_BITS, SampleRange
from aro_datasets.errors import StoreError
from aro_datasets.images import decode, in_parallel, letterbox
from aro_datasets.schema import Annotation, Dataset, Sample
from aro_datasets.storage.cache import CacheEntry, make_room

_LAYOUT = 2
"""Part of the file's name. Raise it when the content changes."""
_CHUNK = 1 << 22
_CRC_RESIDUE = 0x2144DF1C
"""The CRC-32 of any bytes followed by their own."""


class _Row(msgspec.Struct, array_like=True):
    size: tuple[int, int]
    original_size: tuple[int, int]
    boxes: bytes
    labels: bytes
    crowd: bytes
    kept_top_byte: bool

    def annotation(self) -> Annotation:
        return Annotation(
            *self.original_size,
            np.frombuffer(self.boxes, np.float32).reshape(-1, 4),
            np.frombuffer(self.labels, np.int32),
            np.frombuffer(self.crowd, np.bool_),
        )


class DecodedSplit:
    """A split's letterboxed images and their labels. The first process on a machine to ask decodes them."""

    def __init__(
        self,
        dataset: Dataset,
        split: str,
        imgsz: int,
        enhancement: str = "none",
        sample_range: SampleRange | msgspec.UnsetType | None = msgspec.UNSET,
    ) -> None:
        """`sample_range` is the dataset's own, unless one is given."""
        if sample_range is msgspec.UNSET:
            sample_range = dataset.summary.sample_range
        samples = dataset.samples(split)
        self.shape = dataset.summary.splits[split].images, imgsz, imgsz, 3
        self.nbytes = int(np.prod(self.shape))
        # The parts come from a manifest and a weights file, and must not be able to name a path.
        parts = f"{dataset.summary.fingerprint} {split} {enhancement} {sample_range}"
        key = hashlib.sha256(parts.encode()).hexdigest()
        entry = CacheEntry(f"{key}-{imgsz}.decoded{_LAYOUT}")
        images = partial(in_parallel, partial(_decoded, imgsz, enhancement, sample_range), samples)
        self._lease = entry.prepare(
            lambda: [entry.path], lambda: _is_sound(entry.path), lambda: _write(entry.path, images(), self.nbytes)
        )
        with entry.lock:
            # The open file is ours even if someone clears the cache.
            self._file = entry.path.open("rb")
        self._file.seek(self.nbytes)
        rows = msgspec.msgpack.decode(self._file.read()[:-4], type=list[_Row])
        self.sizes = np.array([row.size for row in rows])
        """(images, 2): width and height without the padding."""
        self.original_sizes = np.array([row.original_size for row in rows])
        self.annotations = [row.annotation() for row in rows]
        """In the original images' coordinates."""
        self.sample_range = FULL_16_BITS if any(row.kept_top_byte for row in rows) else sample_range
        """As it was applied: shards that record none may still hold 16-bit images."""

    def mapped(self) -> NDArray[np.uint8]:
        """Maps the images into memory. Pages that were read count as this process's until the array is dropped."""
        # Read-only, because Linux refuses a private, writable mapping that is larger than its memory.
        return np.memmap(self._file, np.uint8, "r", shape=self.shape)


def _decoded(
    imgsz: int, enhancement: str, sample_range: SampleRange | None, sample: Sample
) -> tuple[NDArray[np.uint8], _Row]:
    pixels, size = letterbox(decode(sample.image, sample.name, sample_range), imgsz, imgsz, enhancement)
    truth = sample.annotation
    labels = truth.boxes.tobytes(), truth.labels.tobytes(), truth.crowd.tobytes()
    return pixels, _Row(size, (truth.width, truth.height), *labels, not sample_range and has_16_bits(sample.image))


def _is_sound(path: Path) -> bool:
    if not path.exists():
        return False
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            checksum = zlib.crc32(chunk, checksum)
    return checksum == _CRC_RESIDUE


def _write(path: Path, images: Iterator[tuple[NDArray[np.uint8], _Row]], size: int) -> None:
    """Writes the file in place: the lock keeps readers out, and the checksum exposes an interrupted write."""
    path.unlink(missing_ok=True)
    make_room(size)
    remedy = "Free some space, use a smaller --imgsz, or set ARO_CACHE_DIR to a larger disk."
    if size > (free := shutil.disk_usage(path.parent).free):
        raise StoreError(
            f"The decoded images take {size / 2**30:.1f} GiB, and {path.parent} has {free / 2**30:.1f}. {remedy}"
        )
    rows, checksum = [], 0
    try:
        with path.open("wb") as file:
            for pixels, row in images:
                file.write(pixels.data)
                checksum = zlib.crc32(pixels.data, checksum)
                rows.append(row)
            index = msgspec.msgpack.encode(rows)
            file.write(index + zlib.crc32(index, checksum).to_bytes(4, "little"))
    except OSError as error:
        path.unlink(missing_ok=True)
        raise StoreError(f"{error.filename or path}: {error.strerror}. {remedy}") from error
