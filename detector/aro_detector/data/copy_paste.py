"""Copy-paste of small objects, cut out by their boxes. A sample has a place for one in each quarter."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aro_detector.data.batch import Batch
from aro_detector.data.boxes import intersection
from aro_detector.data.geometry import affine, transformed_size
from aro_detector.data.loading import Indices, Labels
from aro_detector.data.shapes import Size

PASTES = 4
DRAWS_PER_PASTE = 9

_SMALL = 1 / 12
"""The longest side of a small object, as a share of the image size."""
_PATCH = 1 / 8
"""Room for such an object at the largest zoom, with its feathered edge."""
_ZOOM, _DEGREES, _FEATHER = 0.3, 15.0, 0.15
_MAX_COVERED = 0.25
"""A paste is left out if it would hide more of a labelled object."""


class SmallObjects:
    """Draws objects to paste, on the host. Where few are small, the smallest tenth are used, shrunk to fit."""

    def __init__(self, labels: Labels, imgsz: int) -> None:
        sides = (labels.boxes[:, 2:] - labels.boxes[:, :2]).amax(1).numpy()
        self._small = sides <= max(_SMALL * imgsz, float(np.quantile(sides, 0.1)))
        self._first, self._counts = labels.first_box.numpy(), labels.box_counts.numpy()

    def draw(self, rng: np.random.Generator, block: Indices) -> NDArray[np.int64]:
        """Choose (len(block), PASTES, 2): a place in the block, and a box of that image, or -1 for none."""
        counts = self._counts[block]
        rows = np.repeat(np.arange(len(block)), counts)
        boxes = np.arange(len(rows)) + (self._first[block] - (counts.cumsum() - counts))[rows]
        choices = np.column_stack([rows, boxes])[self._small[boxes]]
        return rng.choice(choices if len(choices) else np.array([[0, -1]]), (len(block), PASTES))


class Paster:
    """Pastes small objects into a batch, on the device."""

    def __init__(self, labels: Labels, block: Tensor, block_ids: Tensor, size: Size) -> None:
        self._labels, self._block, self._block_ids = labels, block, block_ids
        self._imgsz, device = block.shape[1], block.device
        self._side = round(_PATCH * self._imgsz)
        self._steps = torch.arange(self._side, device=device)
        halves = torch.tensor(size[::-1], device=device)[:, None, None] // 2
        self._quarters = torch.tensor([[0, 1, 0, 1], [0, 0, 1, 1]], device=device)[:, None] * halves
        self._room = halves - self._side

    def __call__(
        self,
        batch: Batch,
        sources: Tensor,
        draws: Tensor,
        colours: Tensor,
        chance: Tensor,
        hyper: Mapping[str, Tensor],
    ) -> Batch:
        """Paints into the batch's images. `sources` comes from `SmallObjects`; `colours` has a matrix an image."""
        rows, source = sources.unbind(-1)
        draws = draws.unflatten(1, (DRAWS_PER_PASTE, PASTES)).movedim(1, 0)
        corners = self._labels.boxes[source].movedim(-1, 0)
        size = corners[2:] - corners[:2]
        turn: dict[str, Tensor | float] = {"scale": _ZOOM, "degrees": hyper["degrees"] + _DEGREES, "shear": 0.0}
        matrix = affine(draws[1:3], 2 * draws[3:7] - 1, {**hyper, **turn})
        matrix = matrix * (_SMALL * self._imgsz / size.amax(0)).clamp(max=1)
        corner = self._quarters + (draws[7:] * self._room).long()
        boxes = torch.cat([corner + self._side / 2, transformed_size(matrix, *size)])
        valid = (draws[0] < chance) & (source >= 0) & ~self._would_hide(boxes, batch)

        patches, opacity = self._cut(rows, (corners[:2] + corners[2:]) / 2, size, matrix)
        patches = (patches.flatten(1, 3) @ colours.mT).clamp(0, 1)
        self._paint(batch.images, corner, patches, opacity * valid[..., None, None])
        image_index = torch.arange(valid.numel(), device=valid.device) // PASTES
        added = boxes.flatten(1), self._labels.classes[source].flatten(), image_index, valid.flatten()
        fields = (torch.cat(pair, -1) for pair in zip(batch[1:5], added, strict=True))
        return Batch._make([batch.images, *fields, *batch[5:]])

    def _would_hide(self, pasted: Tensor, batch: Batch) -> Tensor:
        own, there = pasted[:, batch.image_index], batch.boxes[..., None]
        shared = intersection(own, there) / (there[2] * there[3]) * batch.valid[:, None]
        index = batch.image_index[:, None].expand_as(shared)
        return torch.zeros_like(pasted[0]).scatter_reduce_(0, index, shared, "amax") > _MAX_COVERED

    def _cut(self, rows: Tensor, middle: Tensor, size: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """Pixels (images, PASTES, side, side, 3) on 0..255, and their opacity."""
        offsets = self._steps + (0.5 - self._side / 2)
        a, b, c, d = matrix[..., None, None]
        away = torch.stack([d * offsets - b * offsets[:, None], a * offsets[:, None] - c * offsets]) / (
            a * d - b * c
        )
        opacity = (1 + (1 - (2 * away.abs() / size[..., None, None]).amax(0)) / _FEATHER).clamp(0, 1)
        last = self._labels.sizes[self._block_ids[rows]].movedim(-1, 0)[..., None, None] - 1
        place = torch.minimum((middle[..., None, None] + away - 0.5).clamp(min=0), last)
        low, high = place.floor().long(), place.ceil().long()
        across, down = (place - low)[..., None]

        def line(y: Tensor) -> Tensor:
            start = (rows[..., None, None] * self._imgsz + y) * self._imgsz
            left, right = (self._block.view(-1, 3)[start + x].float() for x in (low[0], high[0]))
            return torch.lerp(left, right, across)

        return torch.lerp(line(low[1]), line(high[1]), down), opacity

    def _paint(self, images: Tensor, corner: Tensor, patches: Tensor, opacity: Tensor) -> None:
        pixels = images.permute(0, 2, 3, 1).view(-1, 3)
        left, top = corner[..., None, None]
        image = torch.arange(len(images), device=images.device)[:, None, None, None]
        height, width = images.shape[2:]
        index = ((image * height + top + self._steps[:, None]) * width + left + self._steps).flatten()
        pixels[index] = torch.lerp(pixels[index], patches.flatten(0, 1), opacity.flatten()[:, None])
