"""Rotated boxes, keypoints and further columns give the right upright box."""

import json
import math

import cv2
import numpy as np
import pytest

from aro_datasets.errors import AroError
from aro_datasets.readers.checks import Findings
from aro_datasets.readers.discovery import list_dataset
from support import write_files

WIDTH, HEIGHT = 200, 100


def read(root, files):
    """The corners of all boxes, and all that was noted."""
    write_files(root, files)
    findings = Findings()
    entries = list_dataset(root, findings).splits["train"]
    boxes = [box.corners for entry in entries for box in entry.read_boxes(WIDTH, HEIGHT)]
    assert not findings.errors
    return boxes, " ".join(note.what for note in findings.notes())


def yolo(rows):
    files = {"classes.txt": "fish"}
    for number, row in enumerate(rows):
        files |= {f"{number:03}.jpg": "", f"{number:03}.txt": "0 " + " ".join(f"{value:.6f}" for value in row)}
    return files


def coco(annotations, **image):
    images = [{"id": 1, "file_name": "a.jpg", "width": WIDTH, "height": HEIGHT} | image]
    annotations = [{"image_id": 1, "category_id": 1} | each for each in annotations]
    document = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "fish"}]}
    return {"a.jpg": "", "a.json": json.dumps(document)}


def voc(objects, size=""):
    body = "".join(f"<object><name>fish</name>{each}</object>" for each in objects)
    return {"a.jpg": "", "a.xml": f"<annotation>{size}{body}</annotation>"}


def tags(parent, names, values):
    inner = "".join(f"<{name}>{value}</{name}>" for name, value in zip(names.split(), values, strict=True))
    return f"<{parent}>{inner}</{parent}>"


def points(x, y, w, h, degrees):
    return cv2.boxPoints(((x, y), (w, h), degrees)).astype(float)


def bndbox(x, y, w, h):
    return tags("bndbox", "xmin ymin xmax ymax", (x - w / 2, y - h / 2, x + w / 2, y + h / 2))


ROTATED = {
    "cvat coco": (
        coco,
        lambda x, y, w, h, a: {"bbox": [x - w / 2, y - h / 2, w, h], "attributes": {"rotation": a}},
    ),
    "detectron2": (coco, lambda x, y, w, h, a: {"bbox": [x, y, w, h, -a]}),
    "centre and radians": (coco, lambda x, y, w, h, a: {"bbox": [x, y, w, h, math.radians(a)]}),
    "odtk": (coco, lambda x, y, w, h, a: {"bbox": [x - w / 2, y - h / 2, w, h, math.radians(a)]}),
    "coco corners": (coco, lambda *box: {"bbox": points(*box).ravel().tolist()}),
    "coco outline": (
        coco,
        lambda *box: {"bbox": [1, 1, 2, 2, 3], "segmentation": [points(*box).ravel().tolist()]},
    ),
    "cvat voc": (
        voc,
        lambda *box: (
            bndbox(*box[:4]) + f"<attributes>{tags('attribute', 'name value', ('rotation', box[4]))}</attributes>"
        ),
    ),
    "rolabelimg": (voc, lambda *box: tags("robndbox", "cx cy w h angle", (*box[:4], math.radians(box[4])))),
    "voc corners": (voc, lambda *box: tags("bndbox", "x0 y0 x1 y1 x2 y2 x3 y3", points(*box).ravel())),
    "obb": (yolo, lambda *box: (points(*box) / (WIDTH, HEIGHT)).ravel()),
    "obb and track id": (yolo, lambda *box: [*(points(*box) / (WIDTH, HEIGHT)).ravel(), 12]),
    "yolo degrees": (yolo, lambda *box: np.divide(box, (WIDTH, HEIGHT, WIDTH, HEIGHT, 1))),
    "yolo radians": (yolo, lambda *box: np.divide(box, (WIDTH, HEIGHT, WIDTH, HEIGHT, 180 / math.pi))),
}


@pytest.mark.parametrize("form", ROTATED)
def test_rotated_boxes_agree_with_opencv(tmp_path, form):
    boxes = np.random.default_rng(0).uniform((22, 22, 20, 5, 0), (178, 78, 40, 15, 360), (60, 5)).tolist()
    dataset, write = ROTATED[form]
    found, _ = read(tmp_path, dataset([write(*box) for box in boxes]))
    truth = [[*points(*box).min(0), *points(*box).max(0)] for box in boxes]
    np.testing.assert_allclose(found, truth, atol=1e-2)


@pytest.mark.parametrize("rotation", [0, 180.0, None, "left"])
def test_a_box_that_is_not_turned_keeps_its_exact_corners(tmp_path, rotation):
    files = coco([{"bbox": [10.1, 20.2, 30.3, 7.7], "attributes": {"rotation": rotation}}])
    assert read(tmp_path, files) == ([(10.1, 20.2, 10.1 + 30.3, 20.2 + 7.7)], "")


def scaled(corners):
    return np.multiply(corners, (WIDTH, HEIGHT, WIDTH, HEIGHT))


@pytest.mark.parametrize("tail", [[], [31]])
@pytest.mark.parametrize("third", [None, "visibility", "confidence"])
@pytest.mark.parametrize("count", [2, 3, 4, 17])
def test_keypoints_without_kpt_shape(tmp_path, count, third, tail):
    random, rows, truth = np.random.default_rng(count), [], []
    for _ in range(30):
        size = random.uniform(0.05, 0.5, 2)
        low = random.uniform(0, 1 - size)
        marks = low + size * random.random((count, 2))
        if third:
            marks = np.c_[marks, random.integers(1, 3, count) if third == "visibility" else random.random(count)]
        marks[random.random(count) < 0.1] = 0
        rows.append([*(low + size / 2), *size, *marks.ravel(), *tail])
        truth.append([*low, *(low + size)])
    found, notes = read(tmp_path, yolo(rows))
    np.testing.assert_allclose(found, scaled(truth), atol=1e-3)
    assert "keypoints" in notes


@pytest.mark.parametrize("centres", [(0.2, 0.8), (0.45, 0.55)])
@pytest.mark.parametrize("corners", [(3, 4), (4, 5), (5, 6), (30, 31), (3, 30)])
def test_polygons_are_not_taken_for_keypoints(tmp_path, corners, centres):
    random, outlines = np.random.default_rng(1), []
    for _ in range(30):
        count = random.integers(*corners)
        angles = (np.arange(count) + random.uniform(0, 0.8, count)) * math.tau / count + random.uniform(0, 7)
        spokes = np.c_[np.cos(angles), np.sin(angles)] * random.uniform(0.08, 0.15, (count, 1))
        outlines.append(random.uniform(*centres, 2) + spokes)
    found, _ = read(tmp_path, yolo([each.ravel() for each in outlines]))
    np.testing.assert_allclose(found, scaled([[*each.min(0), *each.max(0)] for each in outlines]), atol=1e-3)


def test_rows_that_could_be_either_are_noted(tmp_path):
    assert "kpt_shape" in read(tmp_path, yolo([[0.4, 0.4, 0.6, 0.4, 0.6, 0.55, 0.5, 0.58]]))[1]


@pytest.mark.parametrize(
    ("row", "word"),
    [
        ([0.5, 0.5, 0.2, 0.4, 17], "track id"),
        ([0.5, 0.5, 0.2, 0.4, -1], "track id"),
        ([17, 0.5, 0.5, 0.2, 0.4], "track id"),
        ([0.5, 0.5, 0.2, 0.4, 0.93], "confidence"),
        ([0.5, 0.5, 0.2, 0.4, 0.93, 1], "confidence and a track id"),
        ([0.4, 0.3, 0.6, 0.3, 0.6, 0.7, 0.4, 0.7, 0.93], "confidence"),
    ],
)
def test_further_columns(tmp_path, row, word):
    found, notes = read(tmp_path, yolo([row]))
    np.testing.assert_allclose(found, [[80, 30, 120, 70]])
    assert word in notes


@pytest.mark.parametrize(
    "rows",
    [
        [[0.9, 0.9, 0.8, 0.9, 0.8, 0.8], [0.9, 0.9, 0.8, 0.9, 0.8, 0.8, 0.7]],
        [[0.9, 0.9, 0.8, 0.9, 0.8, 0.8], [0.9, 0.9, 0.8, 0.9, 0.8]],
        [[0.5, 0.5, 0.2, 0.2], [0.5, 0.5, 0.2, 0.2, 0, 0.3, 0.3, 0.1, 0.1]],
    ],
)
def test_rows_that_are_cut_or_run_together_are_errors(tmp_path, rows):
    write_files(tmp_path, yolo(rows))
    for entry in list_dataset(tmp_path, findings := Findings()).splits["train"]:
        list(entry.read_boxes(WIDTH, HEIGHT))
    assert ["001.txt:1: expected" in error for error in findings.errors] == [True]


@pytest.mark.parametrize("form", ["coco", "voc"])
def test_a_stated_size_may_be_one_pixel_off(tmp_path, form):
    def files(width, height):
        if form == "coco":
            return coco([{"bbox": [10, 10, 20, 20]}], width=width, height=height)
        return voc([bndbox(20, 20, 20, 20)], tags("size", "width height", (width, height)))

    found, notes = read(tmp_path, files(199, 100.6))
    assert (found, "rounding" in notes) == ([(10, 10, 30, 30)], True)
    with pytest.raises(AroError, match="labelled at 198x100"):
        read(tmp_path, files(198, 100))
