"""Non-maximum suppression on many images at once."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def diou_nms(
    boxes: Tensor, scores: Tensor, labels: Tensor, threshold: Tensor | float, most: int, stop_early: bool = False
) -> tuple[Tensor, Tensor]:
    """Greedy DIoU-NMS within each class. `boxes` is (4, images, candidates): centres and sizes.

    Returns the survivors' indices and scores, (images, up to `most`). Unused places score zero.
    The number of operations is fixed, unless it may stop early. The loop is most of a validation's operations,
    so it works in place, and on floats only.
    """
    table = torch.cat([boxes, (boxes[2] * boxes[3])[None], labels[None].to(boxes.dtype)])
    table[2:4] /= 2
    centre, half, area, label = table[:2], table[2:4], table[4], table[5]
    offset, reach, apart = (torch.empty_like(centre) for _ in range(3))
    overlap, scratch = torch.empty_like(area), torch.empty_like(area)
    remaining = scores.clone()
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
    return torch.cat(survivors, 1), torch.cat(survivor_scores, 1)


def sparse_diou_nms(
    boxes: Tensor, scores: Tensor, labels: Tensor, threshold: float, most: int
) -> tuple[Tensor, Tensor]:
    """`diou_nms` for crowded images on a CPU: a survivor is compared with its neighbours, not with every box."""
    kept = torch.zeros(len(scores), min(most, scores.shape[1]), dtype=torch.int64)
    kept_scores = scores.new_zeros(kept.shape)
    for image, own in enumerate(zip(boxes.numpy().swapaxes(0, 1), scores.numpy(), labels.numpy(), strict=True)):
        survivors = torch.from_numpy(np.fromiter(islice(_survivors(*own, threshold), most), np.int64))
        kept[image, : len(survivors)], kept_scores[image, : len(survivors)] = survivors, scores[image, survivors]
    return kept, kept_scores


def _survivors(
    boxes: NDArray[np.float32], scores: NDArray[np.float32], labels: NDArray[np.int64], threshold: float
) -> Iterator[int]:
    """Yield the indices of one image's surviving boxes, best first."""
    order = np.argsort(boxes[0] - boxes[2] / 2)
    boxes, labels, alive = np.ascontiguousarray(boxes[:, order]), labels[order], scores[order] > 0
    centre, area = boxes[:2], boxes[2] * boxes[3]
    low, high = centre - boxes[2:] / 2, centre + boxes[2:] / 2
    # Two boxes pass the threshold only if their spans along x do, which bounds the other one's left edge.
    starts, ends = np.searchsorted(low[0], [high[0] - boxes[2] / max(threshold, 1e-9), high[0]])
    for best in np.lexsort((order, -scores[order])).tolist():
        if alive[best]:
            yield order[best]
            own, near = slice(best, best + 1), slice(starts[best], ends[best])
            shared = np.minimum(high[:, near], high[:, own]) - np.maximum(low[:, near], low[:, own])
            enclosing = np.square(boxes[2:, near] + boxes[2:, own] - shared)
            offset = np.square(centre[:, near] - centre[:, own])
            overlap = np.multiply(*np.maximum(shared, 0))
            # DIoU > threshold, multiplied out because a box may have no size.
            union, diagonal = area[near] + area[best] - overlap, enclosing[0] + enclosing[1]
            apart = overlap * diagonal <= (threshold * diagonal + offset[0] + offset[1]) * union
            alive[near] &= apart | (labels[near] != labels[best])
