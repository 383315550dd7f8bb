import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pycocotools import mask
from torchvision import ops

from aro_detector.data.batch import Batch
from aro_detector.families.yolo.anchors import fit_anchors
from aro_detector.families.yolo.box_losses import ciou_loss, siou_loss
from aro_detector.families.yolo.loss import DetectionLoss, class_weights, focal_loss, varifocal_loss
from aro_detector.families.yolo.models.head import decode_boxes, site_table

ANCHORS = torch.tensor(
    [[[4, 4], [6, 9], [9, 6]], [[12, 12], [14, 22], [22, 14]], [[30, 30], [30, 50], [50, 40.0]]]
)
GAINS = {"box_gain": 5.0, "class_gain": 2.0, "object_gain": 0.7}


def detection_loss(parts=("siou", "varifocal"), counts=(1, 1, 1)):
    return DetectionLoss(ANCHORS, (64, 64), parts, torch.tensor(counts))


def paper_siou(box, truth):
    (x, y, w, h), (tx, ty, tw, th) = box, truth
    iou = mask.iou([[x - w / 2, y - h / 2, w, h]], [[tx - tw / 2, ty - th / 2, tw, th]], [0]).item()
    angle = math.cos(2 * (math.asin(abs(ty - y) / math.hypot(tx - x, ty - y)) - math.pi / 4))
    cw = max(x + w / 2, tx + tw / 2) - min(x - w / 2, tx - tw / 2)
    ch = max(y + h / 2, ty + th / 2) - min(y - h / 2, ty - th / 2)
    distance = sum(1 - math.exp(-(2 - angle) * rho) for rho in (((tx - x) / cw) ** 2, ((ty - y) / ch) ** 2))
    shape = sum((1 - math.exp(-abs(a - b) / max(a, b))) ** 4 for a, b in ((w, tw), (h, th)))
    return 1 - iou + (distance + shape) / 2, iou


def batch_of(boxes, valid=True):
    count = len(boxes)
    index = torch.arange(count)
    return Batch(
        torch.zeros(2, 3, 64, 64),
        torch.as_tensor(boxes).T,
        index % 3,
        index % 2,
        torch.full((count,), valid),
        torch.zeros(2),
    )


@pytest.mark.parametrize("size", [(64, 160), (128, 64)])
def test_on_a_rectangle_candidates_are_the_sites_around_each_box(size):
    sides = torch.tensor(size[::-1])
    centres = torch.rand(200, 2, generator=torch.Generator().manual_seed(0)) * sides
    batch = batch_of(torch.cat([centres, torch.full((200, 2), 15.0)], 1))
    loss = DetectionLoss(ANCHORS, size, (), torch.ones(3))
    rows, _, allowed = loss.candidates(batch, torch.tensor(1e3))
    table = site_table(ANCHORS, *size)
    for centre, image, own, kept in zip(centres, batch.image_index, rows, allowed, strict=True):
        away = (table[:, :2] - centre).abs() / table[:, 4:]
        near = (away.amax(1) < 1) & (away.amin(1) < 0.5)
        assert sorted((own[kept] - image * len(table)).tolist()) == near.nonzero().flatten().tolist()


def test_siou_follows_equations_16_to_22():
    a, b = torch.rand(2, 4, 200, generator=torch.Generator().manual_seed(0)).double() * 40 + 1
    expected = [paper_siou(box, truth) for box, truth in zip(a.T.tolist(), b.T.tolist(), strict=True)]
    np.testing.assert_allclose(torch.stack(siou_loss(a, b), 1), expected, atol=1e-4)


def test_siou_is_zero_and_differentiable_where_the_boxes_coincide():
    box = torch.tensor([5.0, 5, 2, 3], requires_grad=True)
    loss, _ = siou_loss(box, box.detach())
    assert loss.item() == pytest.approx(0, abs=1e-6)
    assert torch.autograd.grad(loss, box)[0].isfinite().all()


def test_varifocal_follows_equation_15():
    p, q = 0.3, 0.8
    expected = [-q * (q * math.log(p) + (1 - q) * math.log(1 - p)), -0.75 * p**2 * math.log(1 - p)]
    np.testing.assert_allclose(varifocal_loss(torch.tensor([p, p]).logit(), torch.tensor([q, 0])), expected, 1e-5)


def test_ciou_and_focal_loss_equal_torchvisions():
    a, b = torch.rand(2, 4, 200, generator=torch.Generator().manual_seed(0)).double() * 40 + 1
    corners = (ops.box_convert(each.T, "cxcywh", "xyxy") for each in (a, b))
    torch.testing.assert_close(ciou_loss(a, b)[0], ops.complete_box_iou_loss(*corners), atol=1e-5, rtol=0)
    logits, is_class = a / 4 - 5, b > 20
    torch.testing.assert_close(focal_loss(logits, is_class), ops.sigmoid_focal_loss(logits, is_class.double(), -1))


def test_class_weights_are_the_papers_and_scale_each_box_by_its_class():
    weights = class_weights(torch.tensor([2797, 10995, 1160, 3269, 0]))
    np.testing.assert_allclose(GAINS["class_gain"] * weights[:4], [3.26, 0.83, 7.85, 2.79], atol=0.005)
    batch, outputs = batch_of([[30.0, 30, 20, 20]]), torch.zeros(2, 252, 8)
    even, rare = (
        loss(
            outputs, batch, loss.candidates(batch, torch.tensor(3.0)), dict.fromkeys(GAINS, 0) | {"class_gain": 1}
        )
        for loss in (detection_loss(["focal"], counts) for counts in ((5, 5, 5), (1, 7, 7)))
    )
    assert rare / even == pytest.approx(5)


def test_the_total_is_equation_25_over_the_assigned_sites():
    generator = torch.Generator().manual_seed(0)
    batch = batch_of(torch.rand(12, 4, generator=generator) * torch.tensor([60, 60, 25, 25]) + 2)
    sites, loss = site_table(ANCHORS, 64, 64), detection_loss()
    outputs = torch.randn(2 * len(sites), 8, generator=generator)
    candidates = loss.candidates(batch, torch.tensor(3.0))
    rows, _, positive = loss.assign(outputs, batch, candidates)
    assert len(set(rows[positive].tolist())) == positive.sum() > 30
    total, objectness = 0, torch.zeros(len(outputs))
    for box, slot in positive.nonzero().tolist():
        row = rows[box, slot]
        site, truth = sites[row % len(sites)], batch.boxes[:, box]
        assert row // len(sites) == batch.image_index[box]
        assert ((truth[:2] - site[:2]).abs() <= site[4]).all()
        siou, iou = paper_siou(decode_boxes(outputs[row, :4], site).tolist(), truth.tolist())
        objectness[row] = max(iou, 1e-3)
        total += (
            5 * siou
            + 2 * varifocal_loss(outputs[row, 5:], objectness[row] * F.one_hot(batch.labels[box], 3)).sum()
        )
    total += 0.7 * F.binary_cross_entropy_with_logits(outputs[:, 4], objectness, reduction="sum")
    torch.testing.assert_close(loss(outputs.view(2, -1, 8), batch, candidates, GAINS), total / positive.sum())


@pytest.mark.parametrize(
    "box", [[0.2, 0.2, 0.4, 0.4], [32.0, 63, 64, 2], [63.9, 63.9, 0.2, 0.2], [32.0, 32, 64, 64]]
)
def test_a_box_that_fits_no_anchor_still_gets_a_site(box):
    assert detection_loss().candidates(batch_of([box]), torch.tensor(1.0)).allowed.any()


def test_a_batch_of_backgrounds_only_lowers_objectness():
    loss, batch = detection_loss(), batch_of([[9.0, 9, 5, 5]], valid=False)
    outputs = torch.zeros(2, 252, 8, requires_grad=True)
    loss(outputs, batch, loss.candidates(batch, torch.tensor(3.0)), GAINS).backward()
    assert (outputs.grad[..., 4] > 0).all()
    assert outputs.grad.count_nonzero() == 2 * 252


def test_anchors_follow_the_boxes():
    sizes = np.array([[4, 8], [40, 20], [200, 200]], np.float32)
    anchors = fit_anchors(np.repeat(sizes, 50, 0))
    np.testing.assert_allclose(anchors[:, 1], sizes, rtol=0.1)
    assert len(np.unique(fit_anchors(sizes[:1]).reshape(9, 2), axis=0)) == 9
