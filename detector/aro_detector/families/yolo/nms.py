"""Non-maximum suppression on many images at once."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

VOTER_SHARE = 0.3
"""A suppressed box votes with what its score has above this share of the survivor's."""
_FIXED_POINT = 2.0**24


class Survivors(NamedTuple):
    """Indices and scores, (images, up to `most`). Unused places score zero."""

    kept: Tensor
    scores: Tensor
    owners: Tensor
    """(images, candidates): the place of the survivor that is or suppressed each, or else one past the last."""


def voted_boxes(boxes: Tensor, scores: Tensor, survivors: Survivors) -> Tensor:
    """Each survivor's box as a weighted mean of itself and those that it suppressed."""
    kept, best, owners = survivors
    theirs = F.pad(best, (0, 1), value=1.0).gather(1, owners).clamp(min=1e-12)
    weights = (scores / theirs - VOTER_SHARE).clamp(min=0)
    # CUDA adds in no fixed order, which only integers forgive.
    terms = (torch.cat([boxes * weights, weights[None]]) * _FIXED_POINT).long()
    sums = terms.new_zeros(len(terms), len(kept), kept.shape[1] + 1)
    sums = sums.scatter_add_(2, owners.expand_as(terms), terms)[..., :-1]
    return sums[:-1] / sums[-1].clamp(min=1)


def diou_nms(
    boxes: Tensor, scores: Tensor, labels: Tensor, threshold: Tensor | float, most: int, stop_early: bool = False
) -> Survivors:
    """Greedy DIoU-NMS within each class. `boxes` is (4, images, candidates): centres and sizes.

    The number of operations is fixed, unless it may stop early. The loop is most of a validation's operations,
    so it works in place, and on floats only.
    """
    table = torch.cat([boxes, (boxes[2] * boxes[3])[None], labels[None].to(boxes.dtype)])
    table[2:4] /= 2
    centre, half, area, label = table[:2], table[2:4], table[4], table[5]
    offset, reach, apart = (torch.empty_like(centre) for _ in range(3))
    overlap, scratch = torch.empty_like(area), torch.empty_like(area)
    remaining, rounds_left_in = scores.clone(), torch.zeros_like(scores)
    survivors, survivor_scores = [], []
    for _ in range(min(most, scores.shape[1])):
        score, best = remaining.max(1, keepdim=True)
        survivors.append(best)
        survivor_scores.append(score)
        if stop_early and not score.any():
            break
        winner = table.gather(2, best.expand(len(table), -1, -1))
        torch.sub(centre, winner[:2], out=offset).abs_()
        torch.sub(half, winner[2:4], out=apart).abs_().clamp_(min=offset)
        torch.add(half, winner[2:4], out=reach).sub_(apart)
        enclosing = torch.add(reach, apart, alpha=2, out=apart).square_()
        torch.mul(*reach.clamp_(min=0), out=overlap)
        overlap.div_(torch.add(area, winner[4], out=scratch).sub_(overlap))
        overlap.addcdiv_(torch.add(*offset.square_(), out=scratch), enclosing[0].add_(enclosing[1]), value=-1)
        overlap.sub_(torch.ne(label, winner[5], out=scratch), alpha=2)
        remaining.mul_(overlap.le_(threshold)).scatter_(1, best, 0)
        rounds_left_in.add_(torch.sign(remaining, out=scratch))
    return Survivors(torch.cat(survivors, 1), torch.cat(survivor_scores, 1), rounds_left_in.long())


def sparse_diou_nms(boxes: Tensor, scores: Tensor, labels: Tensor, threshold: float, most: int) -> Survivors:
    """`diou_nms` for crowded images on a CPU: a survivor is compared with its neighbours, not with every box."""
    kept = torch.zeros(len(scores), min(most, scores.shape[1]), dtype=torch.int64)
    kept_scores, owners = scores.new_zeros(kept.shape), torch.full(scores.shape, kept.shape[1])
    for image, own in enumerate(zip(boxes.numpy().swapaxes(0, 1), scores.numpy(), labels.numpy(), strict=True)):
        found = _survivors(*own, threshold, owners[image].numpy())
        survivors = torch.from_numpy(np.fromiter(islice(found, most), np.int64))
        kept[image, : len(survivors)], kept_scores[image, : len(survivors)] = survivors, scores[image, survivors]
    return Survivors(kept, kept_scores, owners)


def _survivors(
    boxes: NDArray[np.float32],
    scores: NDArray[np.float32],
    labels: NDArray[np.int64],
    threshold: float,
    owners: NDArray[np.int64],
) -> Iterator[int]:
    """Yield the indices of one image's surviving boxes, best first, and fill in `owners`."""
    order = np.argsort(boxes[0] - boxes[2] / 2)
    boxes, labels, alive = np.ascontiguousarray(boxes[:, order]), labels[order], scores[order] > 0
    centre, area = boxes[:2], boxes[2] * boxes[3]
    low, high = centre - boxes[2:] / 2, centre + boxes[2:] / 2
    # Two boxes pass the threshold only if their spans along x do, which bounds the other one's left edge.
    starts, ends = np.searchsorted(low[0], [high[0] - boxes[2] / max(threshold, 1e-9), high[0]])
    place = 0
    for best in np.lexsort((order, -scores[order])).tolist():
        if alive[best]:
            own, near = slice(best, best + 1), slice(starts[best], ends[best])
            shared = np.minimum(high[:, near], high[:, own]) - np.maximum(low[:, near], low[:, own])
            enclosing = np.square(boxes[2:, near] + boxes[2:, own] - shared)
            offset = np.square(centre[:, near] - centre[:, own])
            overlap = np.multiply(*np.maximum(shared, 0))
            # DIoU > threshold, multiplied out because a box may have no size.
            union, diagonal = area[near] + area[best] - overlap, enclosing[0] + enclosing[1]
            apart = overlap * diagonal <= (threshold * diagonal + offset[0] + offset[1]) * union
            gone = alive[near] & ~apart & (labels[near] == labels[best])
            owners[order[near][gone]] = owners[order[best]] = place
            alive[near] &= ~gone
            alive[best], place = False, place + 1
            yield order[best]
