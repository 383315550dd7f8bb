"""Non-maximum suppression on many images at once, in a fixed number of operations unless it may stop early."""

import torch
from torch import Tensor


def diou_nms(
    boxes: Tensor, scores: Tensor, labels: Tensor, threshold: Tensor | float, most: int, stop_early: bool = False
) -> tuple[Tensor, Tensor]:
    """Greedy DIoU-NMS within each class. `boxes` is (4, images, candidates): centres and sizes.

    Returns the survivors' indices and scores, (images, up to `most`). Unused places score zero.
    The loop is most of a validation's operations, so it works in place, and on floats only.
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
