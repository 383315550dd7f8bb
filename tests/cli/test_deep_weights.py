"""The sample range in weights, and files that are given as weights by mistake."""

import dataclasses
import io
import json
import os
import shutil

import cv2
import numpy as np
import pytest
import torch

from aro_datasets.errors import AroError
from aro_datasets.imaging.videos import VideoWriter
from aro_detector.families.architecture import Architecture
from aro_detector.training.weights import Weights, pack, unpack
from support import SCRATCH, invoke, read_table


@pytest.fixture(scope="module")
def photo(scenes):
    return cv2.imread(min((scenes / "train/images").iterdir()))


def boxes(weights, pixels, folder):
    folder.mkdir()
    (folder / "best.pt").write_bytes(weights)
    cv2.imwrite(folder / "image.tif", pixels)
    done = invoke("predict", folder / "best.pt", folder / "image.tif", "--out", folder / "out", "--conf", 0.05)
    assert done.exit_code == 0
    return read_table(folder / "out", "predictions.parquet"), done.stderr


def test_predict_scales_as_the_weights_say(learned, photo, tmp_path):
    plain, deep = learned[0].to_bytes(), photo.astype(np.uint16)
    expected = boxes(plain, photo, tmp_path / "a")[0]
    assert expected
    ranged = dataclasses.replace(learned[0], sample_range=(1000.0, 1256.0)).to_bytes()
    assert boxes(ranged, deep + 1000, tmp_path / "b")[0] == expected
    assert boxes(ranged, photo, tmp_path / "c")[0] == expected
    assert "nearly flat" in boxes(ranged, deep + 9000, tmp_path / "d")[1]
    found, said = boxes(plain, deep * 16, tmp_path / "e")
    assert (found, "4095 is white" in said) == (expected, True)


def test_weights_without_the_field_keep_the_top_byte(learned, photo, tmp_path):
    content = unpack("weights", learned[0].to_bytes(), "")
    del content["sample_range"]
    old = Weights.from_bytes(pack("weights", content), "").to_bytes()
    found, said = boxes(old, photo[..., 1].astype(np.uint16) * 16, tmp_path / "a")
    assert (found, "top byte" in said) == (boxes(old, photo[..., 1] >> 4, tmp_path / "b")[0], True)
    with pytest.raises(AroError, match="must rise"):
        Weights.from_bytes(pack("weights", content | {"sample_range": (1.0, 1.0)}), "")


def test_training_records_the_range_and_onnx_tells_it(scenes, tmp_path):
    onnx = pytest.importorskip("onnx")
    for file in shutil.copytree(scenes, tmp_path / "data").glob("*/images/*.jpg"):
        cv2.imwrite(file.with_suffix(".png"), cv2.imread(file).astype(np.uint16) * 16)
        file.unlink()
    options = "--model", "yolov5-lite-s", *SCRATCH, "--epochs", 1, "--imgsz", 64
    invoke("train", "--data", tmp_path / "data", "--out", tmp_path / "run", *options)
    invoke("convert", tmp_path / "run/best.pt", "-o", tmp_path / "a.onnx")
    told = {each.key: each.value for each in onnx.load(tmp_path / "a.onnx").metadata_props}
    assert json.loads(told["sample_range"]) == [0, 4095]


def test_predict_knows_a_video_by_its_content(learned, photo, tmp_path):
    (source := tmp_path / "in").mkdir()
    (tmp_path / "best.pt").write_bytes(learned[0].to_bytes())
    writer = VideoWriter(source / "a.mp4", 10)
    writer.write(photo)
    writer.close()
    (source / "a.mp4").rename(source / "a.lrv")
    (source / "b.heic").write_bytes(b"?")
    done = invoke("predict", tmp_path / "best.pt", source, "--out", tmp_path / "out")
    assert (done.exit_code, "b.heic: a HEIC image" in done.stderr) == (1, True)
    assert (tmp_path / "out/drawn/a.lrv.mp4").exists()


def pickled(content, **options):
    torch.save(content, file := io.BytesIO(), **options)
    return file.getvalue()


def test_other_model_files_are_named_and_run_no_code(tmp_path):
    onnx, safetensors = pytest.importorskip("onnx"), pytest.importorskip("safetensors.torch")

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    theirs = {"model": Payload(), "class": "ultralytics.nn.tasks"}
    for data, words in (
        (pickled(theirs), "--trainer ultralytics --model x.pt"),
        (pickled(theirs, _use_new_zipfile_serialization=False), "an Ultralytics model"),
        (pickled({"a": torch.ones(1)}), "another program's PyTorch file"),
        (pack("checkpoint", {}), "a training's checkpoint"),
        (onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [])).SerializeToString(), "an ONNX model"),
        (safetensors.save({"a": torch.ones(1)}), "a safetensors file"),
    ):
        with pytest.raises(AroError, match=words) as raised:
            Weights.from_bytes(data, "x.pt")
        assert "damaged" not in str(raised.value)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["yolo11n.pt", "YOLOv8s", "yolov5nu.pt", "yolo26n.yaml", "rtdetr-l", "yoloe-11s"])
def test_an_ultralytics_name_suggests_their_trainer(name):
    with pytest.raises(AroError, match="--trainer ultralytics") as raised:
        Architecture(name)
    assert "yolov5-n" not in str(raised.value)
