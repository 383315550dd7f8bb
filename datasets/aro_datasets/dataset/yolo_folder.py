"""A dataset as a plain YOLO folder, for trainers that read files."""

import hashlib
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np

from aro_datasets.dataset.source import SourceDataset
from aro_datasets.decoding.jpeg_ending import JPEG_START, with_end_marker
from aro_datasets.decoding.sample_ranges import SampleRange
from aro_datasets.errors import StoreError
from aro_datasets.images import decode, in_parallel
from aro_datasets.readers.checks import Findings
from aro_datasets.readers.discovery import list_dataset
from aro_datasets.schema import Dataset, Sample
from aro_datasets.storage.cache import SIZE_FILE, CacheEntry, make_room
from aro_datasets.storage.markers import visible_files
from aro_datasets.storage.outputs import OutputFolder
from aro_datasets.text import to_yaml

_LAYOUT = 1
"""Part of the cached folder's name. Raise it when the content changes."""
_CHECKSUM_FILE = ".checksum"


def write_yolo(dataset: Dataset, folder: Path, splits: Iterable[str] | None = None) -> Path:
    """Writes a new YOLO folder, and returns its data.yaml.

    Images are named by their index in the split. Crowd boxes are left out.
    """
    splits = list(splits or dataset.summary.splits)
    for split in splits:
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
    return _write(dataset, folder.joinpath, splits)


def replace_yolo(dataset: Dataset, folder: Path) -> Path:
    """Writes a YOLO folder where the user asks. It may hold an earlier copy, whole or not, and nothing else."""
    with OutputFolder(folder, "yolo", _source_images(dataset)) as output:
        # Ultralytics leaves its .cache files, and renews them when the labels change.
        output.refuse_taken(path for path in visible_files(folder) if path.suffix != ".cache")
        return _write(dataset, output.place, list(dataset.summary.splits))


def _source_images(dataset: Dataset) -> Iterator[Path]:
    if isinstance(dataset, SourceDataset):
        for entries in list_dataset(Path(dataset.location), Findings()).splits.values():
            yield from (entry.image for entry in entries)


def _write(dataset: Dataset, place: Callable[[str], Path], splits: list[str]) -> Path:
    for split in splits:
        for index, sample in enumerate(dataset.samples(split)):
            image, suffix = _widely_readable(sample, dataset.summary.sample_range)
            place(f"images/{split}/{index:08d}{suffix}").write_bytes(image)
            low, high = np.hsplit(sample.annotation.relative_boxes, 2)
            rows = np.column_stack([sample.annotation.trained_labels, (low + high) / 2, high - low])
            np.savetxt(place(f"labels/{split}/{index:08d}.txt"), rows, "%.7g")
    layout = {split: f"images/{split}" for split in splits} | {"names": dataset.summary.classes}
    (file := place("data.yaml")).write_text(to_yaml(layout), encoding="utf-8")
    return file


class CachedYolo:
    """A dataset's YOLO folder in the node cache, which stays there for as long as this object lives."""

    def __init__(self, dataset: Dataset) -> None:
        # The fingerprint comes from a manifest, and must not be able to name a path.
        key = hashlib.sha256(f"{dataset.summary.fingerprint} {dataset.summary.sample_range}".encode()).hexdigest()
        entry = CacheEntry(f"{key}.yolo{_LAYOUT}")
        self.data_yaml = entry.path / "data.yaml"
        folder = entry.path
        self._lease = entry.prepare(
            lambda: _our_files(folder), lambda: _is_sound(folder), lambda: _fill(folder, dataset)
        )


def _is_sound(folder: Path) -> bool:
    recorded = folder / _CHECKSUM_FILE
    return recorded.exists() and recorded.read_bytes() == _checksum(folder)


def _fill(folder: Path, dataset: Dataset) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        write_yolo(dataset, folder)
        (folder / SIZE_FILE).write_text(str(sum(file.stat().st_size for file in _our_files(folder))))
        (folder / _CHECKSUM_FILE).write_bytes(_checksum(folder))
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise StoreError(f"{folder}: {error.strerror}. Free some space, or set ARO_CACHE_DIR.") from error
    make_room(0)


def _our_files(folder: Path) -> list[Path]:
    """Lists the files that we wrote, without those that a trainer leaves beside them."""
    numbered = (file for file in folder.glob("*/*/[0-9]*.*") if file.suffix != ".npy")
    return [*sorted(numbered), *folder.glob("data.yaml")]


def _checksum(folder: Path) -> bytes:
    sums = in_parallel(lambda file: (file.name, zlib.crc32(file.read_bytes())), _our_files(folder))
    return hashlib.sha256(repr(list(sums)).encode()).digest()


def _widely_readable(sample: Sample, sample_range: SampleRange | None) -> tuple[bytes, str]:
    """Returns the image as a JPEG or an upright 8-bit PNG, with its suffix.

    A JPEG gets its end marker, since Ultralytics rewrites one that does not end with it.
    """
    if sample.image.startswith(JPEG_START):
        return with_end_marker(sample.image), ".jpg"
    return cv2.imencode(".png", decode(sample.image, sample.name, sample_range)[..., ::-1])[1].tobytes(), ".png"
