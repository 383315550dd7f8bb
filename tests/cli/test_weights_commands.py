"""aro eval, predict and convert, on a detector that has learned something."""

import dataclasses
import json

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from pycocotools import mask
from pycocotools.coco import COCO

from aro_datasets.images import decode, letterbox
from aro_datasets.imaging.videos import VideoWriter
from aro_detector.families.architecture import Architecture
from aro_detector.families.detector import build_model
from aro_detector.inference.onnx_export import Decoding, to_onnx
from aro_detector.inference.prediction import Predictor
from aro_detector.training.weights import Weights
from support import invoke, read_table

SIDES = "left", "top", "width", "height"


@pytest.fixture
def file(learned, tmp_path):
    (tmp_path / "best.pt").write_bytes(learned[0].to_bytes())
    return tmp_path / "best.pt"


@pytest.fixture(scope="module")
def samples(dataset):
    return [(sample, decode(sample.image, "")) for sample in dataset.samples("train")]


def share_found(rows, annotation):
    truth = np.column_stack([annotation.boxes[:, :2], annotation.boxes[:, 2:] - annotation.boxes[:, :2]])
    found = np.array([[row[side] for side in SIDES] for row in rows] + [[0, 0, 0, 0]], float)
    return (mask.iou(found, truth, [0] * len(truth)).max(0) > 0.5).mean()


def test_eval_gives_classes_curves_and_cost(file, scenes, tmp_path, learned):
    done = invoke("eval", file, "--data", scenes, "--json", "--out", tmp_path / "plots")
    scores = json.loads(done.stdout)
    assert scores["map50"] == pytest.approx(learned[1]["map50"])
    assert scores["map50_95"] == pytest.approx(np.mean([each["map50_95"] for each in scores["classes"]]))
    assert np.sum(scores["confusion"]["counts"], 1)[:3].tolist() == [each["boxes"] for each in scores["classes"]]
    # YOLOv5n is published with 1,763,224 fused parameters for three classes, and 4.1 GFLOPs at 640 px.
    assert scores["parameters"] == 1_763_224
    assert scores["gflops"] * (640 / 96) ** 2 == pytest.approx(4.1, abs=0.05)
    assert scores["fps"] > 0
    assert all(
        cv2.imread(tmp_path / f"plots/{name}.png").std() > 0 for name in ("pr_curve", "f1_curve", "confusion")
    )
    assert "jellyfish" in invoke("eval", file, "--data", scenes).stdout


def test_class_names_stay_text_in_plots(learned, dataset):
    from aro_detector.inference.evaluation import evaluate
    from aro_detector.inference.plots import evaluation_plots

    scored = evaluate(learned[0], dataset)
    scored.confusion["classes"][:2] = [r"$\broken{$", "水母"]
    assert evaluation_plots(scored)["confusion.png"].startswith(b"\x89PNG")


def test_predict_finds_the_objects_of_a_folder_in_both_formats(file, scenes, samples, tmp_path):
    out = tmp_path / "out"
    assert invoke("predict", file, scenes / "train", "--out", out, "--heatmaps").exit_code == 0
    rows = read_table(out, "predictions.parquet")
    assert min(row["score"] for row in rows) >= 0.5
    by_image = [[row for row in rows if row["source"] == f"images/{sample.name}"] for sample, _ in samples]
    assert (
        np.mean([share_found(own, each[0].annotation) for own, each in zip(by_image, samples, strict=True)]) > 0.6
    )
    sample, image = samples[0]
    for kind in ("drawn", "heatmaps"):
        picture = decode((out / kind / "images" / sample.name).read_bytes(), "")
        assert np.abs(picture.astype(int) - image).max() > 60

    assert invoke("predict", file, scenes / "train", "--out", out, "--format", "coco", "--no-draw").exit_code == 0
    coco = COCO(out / "predictions.json")
    assert [(each["bbox"], coco.cats[each["category_id"]]["name"]) for each in coco.anns.values()] == [
        ([row[side] for side in SIDES], row["class"]) for row in rows
    ]


def test_predict_reads_video_and_goes_on_past_unreadable_files(file, samples, tmp_path):
    (source := tmp_path / "in").mkdir()
    (sample, image), writer = samples[0], VideoWriter(source / "dive.MP4", 12)
    for _ in range(40):
        writer.write(cv2.resize(image, None, fx=4, fy=4))
    writer.close()
    for name in ("bad.mp4", "bad.png"):
        (source / name).write_text("not a picture")
    done = invoke("predict", file, source, "--out", source / "out", "--conf", 0.1)
    assert (done.exit_code, "bad.mp4: not a" in done.stderr, "bad.png: not a" in done.stderr) == (1, True, True)
    rows = read_table(source / "out", "predictions.parquet")
    assert {row["frame"] for row in rows} == set(range(40))
    assert share_found([{side: row[side] / 4 for side in SIDES} for row in rows], sample.annotation) > 0.4
    drawn = cv2.VideoCapture(source / "out/drawn/dive.MP4")
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (40, 12)


def test_predict_names_a_cut_video_and_all_classes_keeps_more_boxes(file, samples, tmp_path):
    writer = VideoWriter(video := tmp_path / "dive.avi", 12)
    for _, image in samples:
        writer.write(cv2.resize(image, (96, 72)))
    writer.close()
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 3 // 4])
    counts = []
    for flags in ([], ["--all-classes"]):
        done = invoke("predict", file, video, "--out", tmp_path / "out", "--conf", 0.05, "--no-draw", *flags)
        assert (done.exit_code, "dive.avi: it is cut" in done.stderr) == (1, True)
        counts.append(len(read_table(tmp_path / "out", "predictions.parquet")))
    assert 0 < counts[0] < counts[1]


def test_padding_is_minimal_and_batching_changes_nothing(learned, samples):
    predictor = Predictor(learned[0], confidence=0.05)
    images = [samples[0][1], samples[1][1][:40], samples[2][1], samples[3][1][:, :20]]
    prepared = [predictor.prepare(image) for image in images]
    assert all(
        0 <= padded - own < 32
        for each in prepared
        for padded, own in zip(each.pixels.shape[1::-1], each.size, strict=True)
    )
    assert len({each.pixels.shape for each in prepared}) > 1
    for together, image in zip(predictor.predict_prepared(prepared), images, strict=True):
        np.testing.assert_allclose(together, predictor.predict(image), atol=0.1)
    plain = Predictor(dataclasses.replace(learned[0], enhance="none")).prepare(images[0])
    assert (plain.pixels != prepared[0].pixels).any()


def test_heat_lies_on_the_objects(learned, samples):
    predictor, inside, outside = Predictor(learned[0]), [], []
    for sample, image in samples:
        heat = predictor.heat(predictor.prepare(image))
        on_object = np.zeros(heat.shape, bool)
        for left, top, right, bottom in sample.annotation.boxes.round().astype(int):
            on_object[top:bottom, left:right] = True
        inside.append(heat[on_object].mean())
        outside.append(heat[~on_object].mean())
    assert np.mean(inside) > 2 * np.mean(outside)


def test_the_onnx_file_gives_the_boxes_that_predict_does(file, learned, samples, tmp_path):
    assert invoke("convert", file, "-o", tmp_path / "model.onnx").exit_code == 0
    model = onnx.load(tmp_path / "model.onnx")
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}
    assert b"aro_detector/" not in (tmp_path / "model.onnx").read_bytes()
    described = {each.key: json.loads(each.value) for each in model.metadata_props}
    image = next(image for _, image in samples if min(image.shape[:2]) > 64)
    pixels = letterbox(image, described["imgsz"], described["imgsz"], described["enhance"])[0]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    (boxes,), (scores,) = session.run(None, {"images": pixels.transpose(2, 0, 1)[None] / np.float32(255)})
    site, label = np.unravel_index(scores.argmax(), scores.shape)
    low, high = (np.clip(boxes[site, :2] + sign * boxes[site, 2:] / 2, 0, image.shape[1::-1]) for sign in (-1, 1))
    expected = Predictor(learned[0]).predict(image)[0]
    np.testing.assert_allclose([*low, *(high - low), scores.max(), label], expected, atol=0.05)


@pytest.mark.parametrize(
    "architecture",
    [
        *map(Architecture, ["wbi-yolosf-n", "msff-lite-s", "msff-lite-g"]),
        Architecture("yolov5-n", (), "timm/resnet18"),
    ],
    ids=lambda each: each.flags,
)
@torch.no_grad()
def test_every_kind_of_model_converts(architecture):
    model, images = build_model(architecture, 2), torch.rand(5, 3, 64, 64)
    model.anchors *= 16
    for _ in range(30):  # Without its statistics, a fresh model's outputs hardly depend on the image.
        model(images)
    weights = Weights(architecture, ["a", "b"], 64, {"nms_iou": 0.5}, model.state_dict())
    session = onnxruntime.InferenceSession(to_onnx(weights, 64), providers=["CPUExecutionProvider"])
    expected = Decoding(model.eval(), 64)(images)
    assert expected[0].std(0).mean() > 0.01
    for theirs, ours in zip(session.run(None, {"images": images.numpy()}), expected, strict=True):
        np.testing.assert_allclose(theirs, ours, atol=2e-3)
