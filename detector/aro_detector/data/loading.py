"""A split's labels on the device, and its images there or on their way."""

import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aro_datasets.dataset.decoded import DecodedSplit
from aro_datasets.host.environment import gibibytes
from aro_datasets.schema import Dataset, TrainedOn
from aro_detector.device.lanes import DEVICE_GATE, Lane
from aro_detector.device.memory import as_memory_error, free_memory
from aro_detector.scoring.metrics import Scorer

Indices = NDArray[np.int64]

_DEFAULT_MEMORY_SHARE = 0.3
_BLOCK_IMAGES = 128
_BLOCK_PIXELS = 128 * 640**2


def block_images(imgsz: int) -> int:
    """How many images travel to the device together."""
    return min(_BLOCK_IMAGES, _BLOCK_PIXELS // imgsz**2)


class ImageSource:
    """Serves blocks of images, from memory if `resident`, and otherwise from the node cache, one block ahead."""

    def __init__(self, decoded: DecodedSplit, device: torch.device, resident: bool) -> None:
        self.decoded, self.device, self.resident = decoded, device, resident
        self.imgsz = decoded.shape[1]
        self._mapping = decoded.mapped() if resident and device.type == "cpu" else None
        self._on_device = None
        if resident and device.type != "cpu":
            self._on_device = self.buffer(len(self))
            for ids in self.even_blocks():
                self._on_device[ids[0] : ids[-1] + 1] = self._read(ids)

    def __len__(self) -> int:
        return self.decoded.shape[0]

    def even_blocks(self) -> list[Indices]:
        """Split all the images, in order, into the fewest blocks. None is longer than the first."""
        return np.array_split(np.arange(len(self)), math.ceil(len(self) / block_images(self.imgsz)))

    def buffer(self, count: int) -> Tensor:
        return torch.zeros(count, self.imgsz, self.imgsz, 3, dtype=torch.uint8, device=self.device)

    def fill(self, buffer: Tensor, blocks: Sequence[Indices], lane: Lane) -> Iterator[None]:
        """Copy each block in turn to the start of `buffer`, and yield when it is there."""
        if self._on_device is not None:
            on_device = torch.from_numpy(np.concatenate(blocks)).to(self.device)
            for ids in on_device.split([len(block) for block in blocks]):
                torch.index_select(self._on_device, 0, ids, out=buffer[: len(ids)])
                yield
        elif self._mapping is not None:
            for block in blocks:
                np.take(self._mapping, block, 0, buffer.numpy()[: len(block)], "clip")
                yield
        else:
            with ThreadPoolExecutor(1) as reader:
                ahead = reader.submit(self._upload, blocks[0], lane.copying())
                for number, block in enumerate(blocks, 1):
                    buffer[: len(block)] = ahead.result()
                    lane.wait()  # The copy is done with its source, whose memory the next upload may take.
                    del ahead
                    if number < len(blocks):
                        ahead = reader.submit(self._upload, blocks[number], lane.copying())
                    yield

    def _upload(self, ids: Indices, stream: AbstractContextManager[object]) -> Tensor:
        with stream:
            return self._read(ids).to(self.device)

    def _read(self, ids: Indices) -> Tensor:
        block = torch.empty(
            len(ids), *self.decoded.shape[1:], dtype=torch.uint8, pin_memory=self.device.type == "cuda"
        )
        np.take(self.decoded.mapped(), ids, 0, block.numpy(), "clip")  # Only with "clip" does it copy just once.
        return block


class Images(NamedTuple):
    train: ImageSource
    val: ImageSource


@dataclass(frozen=True, eq=False)
class Labels:
    """A split's boxes in one list, image after image, without crowd boxes."""

    sizes: Tensor
    """(images, 2): width and height of each scaled image."""
    boxes: Tensor
    """(boxes, 4): corners in the scaled images."""
    classes: Tensor
    first_box: Tensor
    box_counts: Tensor

    @classmethod
    def of(cls, split: DecodedSplit) -> "Labels":
        boxes, classes = [], []
        for truth, size in zip(split.annotations, split.sizes, strict=True):
            scale = np.tile(size / (truth.width, truth.height), 2).astype(np.float32)
            boxes.append(truth.boxes[~truth.crowd] * scale)
            classes.append(truth.labels[~truth.crowd])
        counts = torch.tensor([len(row) for row in classes])
        return cls(
            sizes=torch.from_numpy(split.sizes).float(),
            boxes=torch.from_numpy(np.concatenate(boxes)),
            classes=torch.from_numpy(np.concatenate(classes)).long(),
            first_box=counts.cumsum(0) - counts,
            box_counts=counts,
        )

    def to(self, device: torch.device) -> "Labels":
        return Labels(**{name: tensor.to(device) for name, tensor in vars(self).items()})


class TrainingData:
    """The images, labels and scorer that all trainings on one dataset at one size share. None changes them."""

    def __init__(self, dataset: Dataset, imgsz: int, device: torch.device, enhancement: str = "none") -> None:
        self.classes, self.imgsz = dataset.summary.classes, imgsz
        self.trained_on = TrainedOn(dataset.summary.fingerprint, dataset.summary.splitting)
        self._dataset, self._device = dataset, device
        self._memory_left = gibibytes("ARO_IMAGE_MEMORY", int(_DEFAULT_MEMORY_SHARE * free_memory(device)))
        self._images: dict[str, Images] = {}
        self._loading = threading.Lock()
        self.train, self.val = self.images(enhancement)
        self.sample_range = self.train.decoded.sample_range
        self.labels = Labels.of(self.train.decoded)
        self.scorer = Scorer(self.val.decoded.annotations, len(self.classes))

    def images(self, enhancement: str) -> Images:
        """The images with this enhancement, loaded on first use. All have the shapes of `train` and `val`."""
        with self._loading:
            if enhancement not in self._images:
                self._images[enhancement] = Images(*(self._load(split, enhancement) for split in Images._fields))
            return self._images[enhancement]

    def _load(self, split: str, enhancement: str) -> ImageSource:
        decoded = DecodedSplit(self._dataset, split, self.imgsz, enhancement)
        if decoded.nbytes <= self._memory_left:
            # Trials may have taken the memory since it was measured. Streamed images give the same result.
            with suppress(MemoryError), as_memory_error(), DEVICE_GATE.together():
                source = ImageSource(decoded, self._device, resident=True)
                self._memory_left -= decoded.nbytes
                return source
        return ImageSource(decoded, self._device, resident=False)
