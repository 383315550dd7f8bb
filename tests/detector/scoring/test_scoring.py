import math
from functools import partial

import numpy as np
import pytest
import torch
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from aro_datasets.dataset.decoded import DecodedSplit
from aro_datasets.dataset.shards import open_dataset
from aro_datasets.schema import Annotation
from aro_detector.engine.detection import detect, in_original_pixels
from aro_detector.families.yolo.decoding import AnchorDecoder
from aro_detector.families.yolo.models.head import site_table
from aro_detector.families.yolo.nms import diou_nms, sparse_diou_nms, voted_boxes
from aro_detector.inference.evaluation import detect_split, score_split
from aro_detector.inference.prediction import Predictor
from aro_detector.scoring import metrics
from aro_detector.scoring.metrics import Scorer
from support import write_files

DECODING = {"nms_iou": 0.5}


def plain_diou(a, b):
    low, high = [box[:2] - box[2:] / 2 for box in (a, b)], [box[:2] + box[2:] / 2 for box in (a, b)]
    iou = mask.iou([[*low[0], *a[2:]]], [[*low[1], *b[2:]]], [0]).item()
    return iou - ((a[:2] - b[:2]) ** 2).sum() / ((np.maximum(*high) - np.minimum(*low)) ** 2).sum()


def test_batched_nms_equals_the_plain_loop():
    rng = np.random.default_rng(0)
    boxes, scores, labels = rng.uniform(10, 30, (3, 80, 4)), rng.random((3, 80)), rng.integers(0, 2, (3, 80))
    kept, kept_scores, _ = diou_nms(
        torch.tensor(boxes).movedim(-1, 0), torch.tensor(scores), torch.tensor(labels), 0.3, 300
    )
    for image in range(3):
        expected = []
        for index in np.argsort(-scores[image]):
            rivals = [other for other in expected if labels[image, other] == labels[image, index]]
            if all(plain_diou(boxes[image, index], boxes[image, other]) <= 0.3 for other in rivals):
                expected.append(index)
        assert 5 < len(expected) < 60
        assert kept[image][kept_scores[image] > 0].tolist() == expected


@pytest.mark.parametrize("threshold", [0, 0.1, 0.3, 0.55, 0.8, 1])
def test_sparse_nms_equals_the_batched(threshold):
    """With boxes of very different sizes, equal scores, unused places, and a limit that one image reaches."""
    rng = np.random.default_rng(1)
    boxes = np.concatenate([rng.uniform(0, 80, (2, 3, 500)), np.exp(rng.uniform(1, 4.5, (2, 3, 500)))])
    scores = rng.integers(0, 50, (3, 500)) / 50 * (np.arange(500) < [[500], [200], [0]])
    given = *map(torch.tensor, (boxes, scores, rng.integers(0, 2, (3, 500)))), threshold, 300
    sparse, dense = sparse_diou_nms(*given), diou_nms(*given)
    (kept, found, _), (expected, right, _) = sparse, dense
    votes = [voted_boxes(*given[:2], each)[:, :, : right.shape[1]][:, right > 0] for each in (sparse, dense)]
    assert torch.equal(*votes)
    assert found.equal(right)
    assert kept[right > 0].equal(expected[right > 0])


@pytest.mark.parametrize(("seed", "most"), [(0, 30), (1, 30), (2, 150), (3, 400)])
def test_map_equals_pycocotools(seed, most, monkeypatch):
    """With crowd boxes, a background image, an absent class and more detections of a class than are scored."""
    monkeypatch.setattr(metrics, "_PAIRS_AT_ONCE", 100_000)
    rng = np.random.default_rng(seed)
    annotations, truth, detections = [], [], []
    for image, count in enumerate([0, 3, 9, 14, most]):
        boxes = rng.integers(5, 150, (count, 4)).astype(np.float32)
        labels, crowd = rng.choice([0, 1, 3], count).astype(np.int32), rng.random(count) < 0.15
        annotations.append(
            Annotation(300, 300, np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), labels, crowd)
        )
        for box, label, is_crowd in zip(boxes.tolist(), labels.tolist(), crowd.tolist(), strict=True):
            truth.append({"id": len(truth) + 1, "image_id": image, "category_id": label, "bbox": box})
            truth[-1] |= {"iscrowd": is_crowd, "area": box[2] * box[3]}
            detections += [[image, *(box * rng.normal(1, 0.07, 4)), rng.random(), label] for _ in range(2)]
        detections += [[image, *rng.uniform(5, 150, 4), rng.random() ** 4, rng.integers(4)] for _ in range(500)]
    detections = np.array(detections)
    coco = COCO()
    coco.dataset = {"images": [{"id": i} for i in range(5)], "categories": [{"id": i} for i in range(4)]}
    coco.dataset |= {"annotations": truth, "info": {}}
    coco.createIndex()
    reference = COCOeval(coco, coco.loadRes(detections), "bbox")
    if most == 400:
        reference.params.maxDets[-1] = math.ceil(1.5 * np.bincount(annotations[-1].labels).max())
    reference.params.areaRng = reference.params.areaRng[:1]
    reference.evaluate()
    reference.accumulate()
    present = reference.eval["precision"][:, :, [0, 1, 3], 0, -1]
    assert present.mean() > 0.02
    expected = {"map50": present[0].mean(), "map50_95": present.mean()}
    assert Scorer(annotations, 4).score(detections) == pytest.approx(expected, abs=1e-9)
    found = Scorer(annotations, 4).break_down(detections)
    assert list(found.by_label) == [0, 1, 3]
    for label, (scores, curves) in found.by_label.items():
        precision = reference.eval["precision"][:, :, label, 0, -1]
        assert (scores.map50, scores.map50_95) == pytest.approx((precision[0].mean(), precision.mean()), abs=1e-9)
        np.testing.assert_allclose(curves.precision_by_recall, precision[0], atol=1e-9)
        assert curves.recall_by_confidence[0] == pytest.approx(reference.eval["recall"][0, label, 0, -1])
    assert Scorer(annotations, 4).break_down(np.empty((0, 7))).overall.f1 == 0
    assert Scorer(annotations, 4).score(np.empty((0, 7))) == {"map50": 0, "map50_95": 0}


def test_precision_recall_and_confusion_by_hand():
    corners = np.array([[left, 0, left + 10, 10] for left in (0, 20, 40, 60)], np.float32)
    truth = Annotation(200, 20, corners, np.array([0, 0, 0, 1], np.int32), np.zeros(4, bool))
    # Left edge, score and label: right, on nothing, right, right, on another class's box, on nothing.
    rows = [(0, 0.9, 0), (100, 0.8, 0), (20, 0.7, 0), (60, 0.6, 1), (40, 0.65, 1), (120, 0.2, 0)]
    found = Scorer([truth], 2).break_down(
        np.array([[0, left, 0, 10, 10, score, label] for left, score, label in rows])
    )
    assert 0.2 < found.confidence <= 0.6
    first, second = (scores for scores, _ in found.by_label.values())
    assert (first.precision, first.recall, second.precision, second.recall) == pytest.approx(
        (2 / 3, 2 / 3, 0.5, 1)
    )
    assert found.overall.f1 == pytest.approx(2 / 3)
    assert found.confusion == [[2, 1, 0], [0, 1, 0], [1, 0, 0]]


def test_detections_are_in_the_original_image(tmp_path):
    files = {"data.yaml": "train: images\nval: images\nnames: [a, b]", "images/a.jpg": (200, 640)}
    dataset = open_dataset(write_files(tmp_path, files | {"labels/a.txt": "1 0.6 0.3125 0.4 0.25"}))
    split = DecodedSplit(dataset, "val", 64)

    def model(images):
        outputs = torch.zeros(1, 252, 7)
        outputs[..., 4:] = -30
        site = (site_table(anchors, 64, 64)[:, :2] == torch.tensor([12, 20])).all(1).nonzero()[0]
        outputs[0, site, 4] = outputs[0, site, 6] = 30
        return outputs

    anchors = torch.tensor([8.0, 16.0]).expand(3, 3, 2)
    model.decoder = partial(AnchorDecoder, anchors)
    np.testing.assert_allclose(
        in_original_pixels(
            detect(model, torch.tensor(split.mapped()), DECODING), split.sizes, split.original_sizes
        ),
        [[0, 80, 120, 80, 160, 1, 1]],
    )


def test_prediction_keeps_a_crowd_of_thousands():
    def model(images):
        outputs = torch.full((len(images), 6300, 6), -30.0)
        outputs[..., :4] = 0
        outputs[:, : 3 * 1600, 4:] = 3 * images[:, :1, 0, :1] - 1.5  # Three anchors in each of the finest cells.
        return outputs

    model.decoder = partial(AnchorDecoder, torch.full((3, 3, 2), 6.0))
    images = torch.zeros(6, 320, 320, 3, dtype=torch.uint8)
    images[-1] = 255
    assert detect(model, images, DECODING, confidence=0.25)[..., 4].count_nonzero(1).tolist() == [0] * 5 + [1600]


def test_scores_of_a_split_and_by_class_agree_with_the_trainings_own(learned, dataset):
    weights, last = learned
    assert score_split(weights, dataset, "val") == pytest.approx(
        {name: last[name] for name in ("map50", "map50_95")}
    )
    split = DecodedSplit(dataset, "val", weights.imgsz, weights.enhance)
    by_class = Scorer(split.annotations, 4).by_class(detect_split(Predictor(weights), split))
    assert (np.mean(by_class[:3]), by_class[3]) == (pytest.approx(last["map50_95"]), None)


def test_a_predicted_object_has_one_box_and_its_likeliest_class(learned):
    def model(images):
        outputs = torch.full((1, 252, 7), -30.0)
        outputs[..., :4] = 0
        outputs[0, 0, 4:] = torch.tensor([30.0, 1, 2])
        outputs[0, 1, 4:] = torch.tensor([30.0, 1.5, -30])  # Another anchor of that cell.
        outputs[0, 189, 4:] = torch.tensor([30.0, 1, -30])
        return outputs

    model.decoder = partial(AnchorDecoder, torch.full((3, 3, 2), 8.0))
    for one_class, labels in ((True, [1, 0]), (False, [1, 0, 0])):
        predictor = Predictor(learned[0], 64, one_class=one_class)
        predictor.model = model
        assert predictor.predict(np.zeros((64, 64, 3), np.uint8))[:, 5].tolist() == labels


def test_suppressed_boxes_of_the_same_class_vote_by_their_scores():
    centres = torch.tensor([100.0, 104.0, 96.0, 101.0, 300.0])
    boxes = torch.stack([centres, centres, torch.full([5], 80.0), torch.full([5], 80.0)])[:, None]
    scores, labels = torch.tensor([[1.0, 0.6, 0.2, 0.5, 0.4]]), torch.tensor([[0, 0, 0, 1, 0]])
    voted = voted_boxes(boxes, scores, diou_nms(boxes, scores, labels, 0.5, 3))
    assert voted[0, 0].tolist() == pytest.approx([0.7 * 100 + 0.3 * 104, 101, 300])
    assert voted[2, 0].tolist() == pytest.approx([80] * 3)
