"""Label assignment and the loss of eq. 25. Shapes are fixed, and the cost follows the number of boxes."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aro_detector.data.batch import Batch
from aro_detector.data.boxes import iou
from aro_detector.data.shapes import Size
from aro_detector.families.yolo.box_losses import ciou_loss, siou_loss
from aro_detector.families.yolo.models.head import ANCHORS_PER_LEVEL, OBJECTNESS, STRIDES, decode_boxes, site_table

_KEPT_PER_BOX = 10


class Candidates(NamedTuple):
    """The sites that may learn each box. Each field ends in (boxes, candidates)."""

    rows: Tensor
    """Into the outputs of the whole batch, flattened."""
    sites: Tensor
    allowed: Tensor


def varifocal_loss(logits: Tensor, quality: Tensor) -> Tensor:
    """Eq. 15, with alpha 0.75 and gamma 2. `quality` is the IoU for the right class and zero for the rest."""
    weight = torch.where(quality > 0, quality, 0.75 * logits.detach().sigmoid().square())
    return weight * F.binary_cross_entropy_with_logits(logits, quality, reduction="none")


def focal_loss(logits: Tensor, is_class: Tensor) -> Tensor:
    """Focal loss with gamma 2."""
    target = is_class.expand_as(logits).to(logits.dtype)
    return (target - logits.sigmoid()).square() * F.binary_cross_entropy_with_logits(
        logits, target, reduction="none"
    )


def class_weights(counts: Tensor) -> Tensor:
    """Inverse frequencies with a mean of 1 over the boxes. The default `class_gain` makes them the paper's."""
    return counts.sum() / (counts.count_nonzero() * counts.clamp(min=1))


class DetectionLoss:
    """Assigns boxes to sites, and sums one head's box, class and objectness losses."""

    def __init__(self, anchors: Tensor, size: Size, parts: Collection[str], class_counts: Tensor) -> None:
        device = anchors.device
        self._parts, self._class_weights = parts, class_weights(class_counts).to(device)
        self._anchors = anchors
        self._sites = site_table(anchors, *size).T.contiguous()
        self._strides = torch.tensor(STRIDES, device=device)[:, None]
        self._cells = torch.tensor(size[::-1], device=device)[:, None, None, None] // self._strides
        """(2, 1, levels, 1): columns and rows."""
        counts = ANCHORS_PER_LEVEL * self._cells[0, 0] * self._cells[1, 0]
        self._starts = counts.cumsum(0) - counts
        self._neighbours = torch.tensor([[0, 1, 0], [0, 0, 1]], device=device)[:, None, None]
        self._anchor_index = torch.arange(ANCHORS_PER_LEVEL, device=device)

    def candidates(self, batch: Batch, anchor_ratio: Tensor) -> Candidates:
        """The anchors of about a box's size, in its own cell and the two nearest. The best fit always counts."""
        position = batch.boxes[:2, :, None, None] / self._strides
        cell = position.floor()
        cell = (cell + self._neighbours * torch.where(position - cell < 0.5, -1, 1)).long()
        on_grid = ((cell >= 0) & (cell < self._cells)).all(0)
        x, y = cell * on_grid
        index = (self._starts + (y * self._cells[0] + x) * ANCHORS_PER_LEVEL)[..., None] + self._anchor_index

        ratio = batch.boxes[2:].T[:, None, None] / self._anchors
        misfit = torch.maximum(ratio, 1 / ratio).amax(-1)
        fits = misfit <= torch.maximum(anchor_ratio, misfit.amin((1, 2), keepdim=True))
        allowed = (on_grid[..., None] & fits[:, :, None]).flatten(1) & batch.valid[:, None]
        index = index.flatten(1)
        return Candidates(
            index + batch.image_index[:, None] * self._sites.shape[1], self._sites[:, index], allowed
        )

    @torch.no_grad()
    def assign(self, outputs: Tensor, batch: Batch, candidates: Candidates) -> Candidates:
        """Keep the candidates that predict their box best. One that several boxes want goes to the best fit."""
        rows, sites, allowed = candidates
        predicted = decode_boxes(outputs[:, :OBJECTNESS][rows].movedim(-1, 0).contiguous(), sites)
        overlap = torch.where(allowed, iou(predicted, batch.boxes[..., None]).nan_to_num(0), -1)
        overlap, kept = overlap.topk(_KEPT_PER_BOX, 1)
        rows, sites = rows.gather(1, kept), sites.gather(2, kept.expand(len(sites), -1, -1))
        # The position breaks ties, so that exactly one box wins each row.
        position = torch.arange(rows.numel(), device=rows.device).view_as(rows)
        claim = (overlap * 2**20).long() * rows.numel() + position
        best = claim.new_full((len(outputs),), -1).scatter_reduce_(0, rows.flatten(), claim.flatten(), "amax")
        return Candidates(rows, sites, (overlap >= 0) & (best[rows] == claim))

    def __call__(
        self, outputs: Tensor, batch: Batch, candidates: Candidates, hyper: Mapping[str, Tensor]
    ) -> Tensor:
        outputs = outputs.flatten(0, 1)
        rows, sites, positive = self.assign(outputs, batch, candidates)
        picked = outputs.index_select(0, rows.flatten()).T.contiguous().unflatten(1, rows.shape)
        box_logits, object_logits, class_logits = picked[:OBJECTNESS], picked[OBJECTNESS], picked[OBJECTNESS + 1 :]

        box_loss = siou_loss if "siou" in self._parts else ciou_loss
        box, overlap = box_loss(decode_boxes(box_logits, sites), batch.boxes[..., None])
        quality = overlap.detach().clamp(min=1e-3)
        is_class = torch.arange(len(class_logits), device=rows.device)[:, None, None] == batch.labels[:, None]
        classes = self._class_loss(class_logits, is_class, quality, batch.labels).sum(0)
        # Eq. 23 is softplus(logit) - IoU * logit, and only positives have the second term.
        per_row = (
            hyper["box_gain"] * box
            + hyper["class_gain"] * classes
            - hyper["object_gain"] * quality * object_logits
        )
        total = (per_row * positive).sum() + hyper["object_gain"] * F.softplus(outputs[:, OBJECTNESS]).sum()
        # The floor keeps a batch of backgrounds from taking a huge step.
        return total / positive.sum().clamp(min=_KEPT_PER_BOX * len(batch.images) // 2)

    def _class_loss(self, logits: Tensor, is_class: Tensor, quality: Tensor, labels: Tensor) -> Tensor:
        if "focal" in self._parts:
            return focal_loss(logits, is_class) * self._class_weights[labels, None]
        if "varifocal" in self._parts:
            return varifocal_loss(logits, quality * is_class)
        return F.binary_cross_entropy_with_logits(logits, is_class.expand_as(logits).float(), reduction="none")
