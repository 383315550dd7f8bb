"""Batched augmentation. Mosaic, affine and flips are one resampling; colour is one matrix for each image.

Each sample is cut from a plane on which four images meet at the origin. Without mosaic, only the one to
the lower right is there.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from aro_datasets.images import GREY
from aro_detector.data.batch import Batch
from aro_detector.data.copy_paste import DRAWS_PER_PASTE, PASTES, Paster, SmallObjects
from aro_detector.data.geometry import affine, transformed_size
from aro_detector.data.loading import ImageSource, Indices, Labels, block_images
from aro_detector.data.shapes import covering_size, usual_size
from aro_detector.device.lanes import Lane

TILES = 4
DRAWS = 15 + PASTES * DRAWS_PER_PASTE
"""Uniform numbers that one sample uses."""

_MIN_SIDE = 2.0
_MIN_VISIBLE = 0.2
_WINDOW_SPREAD = 2.0
"""Half of the windows on an image that overflows lie against one of its ends, or those would seldom be seen."""
_CPU_PIXELS_PER_THREAD = 1 << 17
_LUMA = (0.299, 0.587, 0.114)


def is_composing(progress: Tensor, mosaic_off: Tensor) -> Tensor:
    """Whether samples still get mosaics and pasted objects. Progress changes nothing else about them."""
    return progress < 1 - mosaic_off


class Plan(NamedTuple):
    """All the random choices of one epoch."""

    blocks: list[Indices]
    """The images that are on hand together. Each block lasts for as many steps as it has batches."""
    rows: Tensor
    """(steps, batch, TILES): places in the step's block."""
    pastes: Tensor
    """(steps, batch, PASTES, 2): the objects to paste, as `SmallObjects` draws them."""
    draws: Tensor
    """(steps, batch, DRAWS): uniform numbers."""


def plan_epoch(
    rng: np.random.Generator, image_count: int, batch: int, block_size: int, small: SmallObjects
) -> Plan:
    """Draw an epoch's random choices.

    Each tile runs through every image of a block, and the last step is filled up from the start. Mosaics stay
    within a block so that a streamed image is read once an epoch, and not once for each tile.
    """
    order = np.resize(rng.permutation(image_count), math.ceil(image_count / batch) * batch)
    blocks = np.split(order, range(block_size, len(order), block_size))
    tiles = [
        np.concatenate([np.resize(rng.permutation(min(len(block), image_count)), len(block)) for block in blocks])
        for _ in range(TILES)
    ]
    rows = torch.from_numpy(np.stack(tiles, -1)).view(-1, batch, TILES)
    pastes = torch.from_numpy(np.concatenate([small.draw(rng, block) for block in blocks])).unflatten(
        0, (-1, batch)
    )
    return Plan(blocks, rows, pastes, torch.from_numpy(rng.random((*rows.shape[:2], DRAWS), np.float32)))


class Augmenter:
    """Makes training batches on the device, from a block of images and a step's part of the `Plan`."""

    def __init__(self, labels: Labels, images: ImageSource, batch: int, shape: str = "square") -> None:
        device, imgsz = images.device, images.imgsz
        self._labels, self._batch = labels.to(device), batch
        self.size = height, width = usual_size(images.decoded, shape)
        self._sides = torch.tensor([width, height], dtype=torch.float32, device=device)
        self._tile_size = covering_size(images.decoded, shape)
        self.block_size = batch * min(max(1, block_images(imgsz) // batch), math.ceil(len(images) / batch))
        self._block = images.buffer(self.block_size)
        self._block_ids = torch.zeros(self.block_size, dtype=torch.int64, device=device)
        self._small, self._image_count = SmallObjects(labels, imgsz), len(images)
        self._paste = Paster(self._labels, self._block, self._block_ids, self.size)
        # On a CPU, a few images at a time stay in its cache.
        on_cpu = torch.get_num_threads() * max(1, _CPU_PIXELS_PER_THREAD // (height * width))
        self._images_at_once = on_cpu if device.type == "cpu" else batch
        counts = labels.box_counts.tolist()
        # No step of `plan_epoch` can hold more boxes than this, so none is ever left out.
        capacity = TILES * sum(sorted(counts * math.ceil(batch / len(counts)))[-batch:])
        self._slots = torch.arange(capacity, device=device)
        self._down, self._across = (torch.arange(side, device=device) + (0.5 - side / 2) for side in self.size)
        self._tile_side = torch.tensor([[0.0, 0.0], [-1.0, 0.0], [0.0, -1.0], [-1.0, -1.0]], device=device)
        self._identity = torch.eye(3, device=device)
        self._to_grey = torch.tensor([_LUMA] * 3, device=device)
        self._quarter_turn = torch.tensor([[0, -1, 1], [1, 0, -1], [-1, 1, 0]], device=device) / math.sqrt(3)

    def plan(self, rng: np.random.Generator) -> Plan:
        return plan_epoch(rng, self._image_count, self._batch, self.block_size, self._small)

    def load_blocks(self, images: ImageSource, blocks: Sequence[Indices], lane: Lane) -> Iterator[int]:
        """Take up each block in turn, and yield the number of steps that it lasts."""
        on_device = torch.from_numpy(np.concatenate(blocks)).to(images.device).split(self.block_size)
        for _, ids in zip(images.fill(self._block, blocks, lane), on_device, strict=True):
            self._block_ids[: len(ids)] = ids
            yield len(ids) // self._batch

    def __call__(
        self, rows: Tensor, pastes: Tensor, draws: Tensor, hyper: Mapping[str, Tensor], progress: Tensor
    ) -> Batch:
        picks = self._block_ids[rows]
        chances, spreads = draws[:, :3].T, 2 * draws[:, 3:14].T - 1
        composing = is_composing(progress, hyper["mosaic_off"])
        mosaic = (chances[0] < hyper["mosaic"]) & composing
        present = mosaic[:, None] | (self._tile_side == 0).all(1)
        sizes = self._labels.sizes[picks] * present[..., None]
        origins = sizes * self._tile_side

        matrix = affine(chances[1:], spreads[:4], hyper)
        sides, place = self._sides, spreads[4:6].T
        window = (_WINDOW_SPREAD * place).clamp(-1, 1) * (sizes[:, 0] - sides).clamp(min=0)
        centre = torch.where(mosaic[:, None], place * sides, sizes[:, 0] + window) / 2
        centre = centre + spreads[6:8].T * hyper["translate"] * sides

        colours = self._colour_matrix(spreads[8:], hyper)
        per_image = rows, sizes, matrix.T, centre, colours
        parts = zip(*(each.split(self._images_at_once) for each in per_image), strict=True)
        pixels = torch.cat([torch.stack(self._paint(*part).unbind(1), -1) for part in parts])
        images = pixels.view(-1, *self.size, 3).permute(0, 3, 1, 2)
        batch = Batch(images, *self._move_boxes(picks, present, origins, matrix, centre), draws[:, 14])
        return self._paste(batch, pastes, draws[:, 15:], colours, hyper["copy_paste"] * composing, hyper)

    def _paint(self, rows: Tensor, sizes: Tensor, matrix: Tensor, centre: Tensor, colours: Tensor) -> Tensor:
        """Resample and recolour, giving (images, 3, pixels) on 0..1."""
        pixels = self._resample(rows, sizes, matrix.T, centre).flatten(2)
        return torch.baddbmm(colours.sum(2, keepdim=True) * GREY, colours, pixels).clamp_(0, 1)

    def _resample(self, rows: Tensor, sizes: Tensor, matrix: Tensor, centre: Tensor) -> Tensor:
        """Look up each output pixel's place on the plane. Gives (batch, 3, height, width), less GREY."""
        tall, wide = self._tile_size
        a, b, c, d = matrix[..., None, None]
        determinant = a * d - b * c
        across, down = self._across / determinant, self._down[:, None] / determinant
        x = d * across + (centre[:, 0, None, None] - b * down)
        y = (centre[:, 1, None, None] - c * across) + a * down
        left, above = (x < 0).float(), (y < 0).float()
        tile = left + 2 * above
        index = tile.flatten(1).long()
        width, height = (sizes[..., axis].gather(1, index).view_as(x) for axis in range(2))
        outside = (x.abs() >= width) | (y.abs() >= height)
        # Half a pixel in from the edge, so that neither padding nor the next tile bleeds in.
        x = torch.minimum((x + left * width).clamp(min=0.5), width - 0.5)
        y = torch.minimum((y + above * height).clamp(min=0.5), height - 0.5) + tile * tall
        x = (x * (2 / wide) - 1).masked_fill(outside, -2)
        grid = torch.stack([x, y * (2 / (TILES * tall)) - 1], -1)
        tiles = self._block[:, :tall, :wide].index_select(0, rows.flatten()).view(len(rows), TILES * tall, wide, 3)
        # Sampling gives zero outside, which must stand for the grey.
        return F.grid_sample(tiles.permute(0, 3, 1, 2).float().sub_(GREY), grid, align_corners=False)

    def _colour_matrix(self, spreads: Tensor, hyper: Mapping[str, Tensor]) -> Tensor:
        hue, saturation, brightness = spreads[..., None, None]
        angle = hue * hyper["hue"] * 2 * math.pi
        # Rodrigues' rotation about the grey axis.
        turn = angle.cos() * self._identity + angle.sin() * self._quarter_turn + (1 - angle.cos()) / 3
        saturate = torch.lerp(self._to_grey, self._identity, 1 + saturation * hyper["saturation"])
        return saturate @ turn * (1 + brightness * hyper["brightness"]) / 255

    def _move_boxes(
        self, picks: Tensor, present: Tensor, origins: Tensor, matrix: Tensor, centre: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Move the tiles' boxes into the sample. Gives the four fields of a `Batch` that describe boxes."""
        labels = self._labels
        counts = (labels.box_counts[picks] * present).flatten()
        ends = counts.cumsum(0)
        filled = self._slots < ends[-1]
        tile = torch.searchsorted(ends, self._slots, right=True) * filled
        source = (labels.first_box[picks.flatten()[tile]] + self._slots - (ends - counts)[tile]) * filled
        image_index = tile // TILES

        corners = labels.boxes[source].T
        x, y = (corners[:2] + corners[2:]) / 2 + (origins - centre[:, None]).flatten(0, 1)[tile].T
        width, height = corners[2:] - corners[:2]
        a, b, c, d = own = matrix[:, image_index]
        sides = self._sides[:, None]
        middle = torch.stack([a * x + b * y, c * x + d * y]) + sides / 2
        size = transformed_size(own, width, height)
        low, high = (edge.clamp(min=0).minimum(sides) for edge in (middle - size / 2, middle + size / 2))
        seen = high - low
        sliver = ((seen < _MIN_SIDE) & (seen < 0.9 * size)).any(0)
        valid = filled & ~sliver & (seen[0] * seen[1] > _MIN_VISIBLE * size[0] * size[1])
        return torch.cat([(low + high) / 2, seen.clamp(min=1e-2)]), labels.classes[source], image_index, valid
