import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.errors import AroError
from aro_datasets.images import decode
from support import write_files

ROWS = "0 0.5 0.5 0.2 0.4\n1 0.25 0.25 0.5 0.5\n"
BOXES = [[40, 15, 60, 35], [0, 0, 50, 25]]
YAML = "train: train/images\nval: val/images\nnames: [fish, crab]\n"


def yolo(root, rows=ROWS, yaml=YAML, **extra):
    files = {"data.yaml": yaml, "train/images/a.b.jpg": (100, 50), "train/labels/a.b.txt": rows}
    return open_dataset(
        write_files(root, files | {"val/images/v.png": (100, 50), "val/labels/v.txt": ROWS} | extra)
    )


def first(dataset):
    return next(dataset.samples("train")).annotation


def notes(dataset):
    return {note.what: note.count for note in dataset.summary.notes}


@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        ROWS.strip(),
        "\ufeff" + ROWS.replace("\n", "\r\n"),
        ROWS.replace("\n", "\r"),
        "\n" + ROWS.replace(" ", "\t").replace("\n", " \n\n"),
        ROWS.replace(" ", ","),
        ROWS.replace(" ", ", ") + ",,,,\n",
        ROWS.replace(" ", ";").replace(".", ","),
        "0.0 5e-1 .5 0.2 0.4\n1 0 0 0.5 0 0.5 0.5 0.1 0.3\n",
    ],
)
def test_rows_as_people_save_them(tmp_path, rows):
    annotation = first(yolo(tmp_path, rows))
    np.testing.assert_allclose(annotation.boxes, BOXES, atol=1e-4)
    assert annotation.labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    "yaml",
    [
        "train: ../train/images\nval: ../val/images\nnc: 2\nnames: ['fish', 'crab']",
        "path: /gone\ntrain: train/images\nvalid: val\ntest:\nnames:\n  1: crab\n  0: fish\n",
        "train: C:\\Users\\me\\set\\train\\images\nval: [/content/set/val/images]\nnames: [fish, crab]",
        "\ufeffNames: [fish, crab]\r\n",
        YAML.encode("utf-16"),
    ],
)
def test_every_description_gives_the_same_dataset(tmp_path, yaml):
    assert yolo(tmp_path / "x", yaml=yaml).summary.fingerprint == yolo(tmp_path / "y").summary.fingerprint


def test_class_names_stay_text(tmp_path):
    assert yolo(tmp_path, yaml="names: [no, 007]").summary.classes == ["no", "007"]


def test_ultralytics_layout_and_list_files(tmp_path):
    files = {"set.yaml": "train: images/train\nval: val.txt\nnames: [a, b]", "val.txt": "./images/val/v.jpg\n"}
    files |= {"images/train/t.JPG": (100, 50), "labels/train/t.txt": ROWS}
    files |= {"images/val/v.jpg": (100, 50), "labels/val/v.txt": ROWS, "images/train/._t.jpg": b"junk"}
    splits = open_dataset(write_files(tmp_path, files)).summary.splits
    assert {name: (split.images, split.boxes) for name, split in splits.items()} == {
        "train": (1, 2),
        "val": (1, 2),
    }


def test_corrections_are_counted(tmp_path):
    rows = "0 0.95 0.5 0.2 0.4\n0 0.5 0.5 0 0.1\n" + 2 * "1 0.25 0.25 0.5 0.5\n"
    dataset = yolo(tmp_path, rows, **{"train/images/empty.jpg": (9, 9), "train/labels/lost.txt": ROWS})
    np.testing.assert_allclose(first(dataset).boxes, [[85, 15, 100, 35], [0, 0, 50, 25]], atol=1e-4)
    assert notes(dataset) == {
        "boxes clipped to the image": 1,
        "zero-size boxes dropped": 1,
        "repeated boxes dropped": 1,
        "images without a label file, taken as backgrounds": 1,
        "label files without an image, left out": 1,
    }


def test_all_errors_are_reported_in_one_pass(tmp_path):
    rows = "0 50 25 20 20\n\n2 .5 .5 .1 .1\nfish .5 .5 .1 .1\n0 .5 .5 .1\n0 nan .5 .1 .1\n0 .5 .5 -.1 .1"
    dataset = yolo(tmp_path, rows, **{"val/images/torn.jpg": b"\xff\xd8"})
    expected = [
        ":1: coordinates must",
        ":3: class 2",
        ":4: expected",
        ":5: expected",
        ":6: ",
        ":7: ",
        "torn.jpg: not",
    ]
    assert all(part in error for part, error in zip(expected, dataset.summary.errors, strict=True))
    with pytest.raises(AroError, match=r"a\.b\.txt:1"):
        dataset.samples("train")


def test_a_stale_path_never_widens_to_all_images(tmp_path):
    files = {"data.yaml": "train: images/train\nval: ../valid/images\nnames: [a, b]"}
    files |= {"images/train/t.jpg": (9, 9), "labels/train/t.txt": ROWS}
    assert "was not found" in open_dataset(write_files(tmp_path, files)).summary.errors[0]


def test_a_path_with_two_meanings_is_refused(tmp_path):
    write_files(tmp_path, {"train/images/other.jpg": (9, 9)})
    with pytest.raises(AroError, match="could mean"):
        yolo(tmp_path / "set", yaml="train: ../train/images\nnames: [a, b]")


def test_a_split_without_labels_is_refused(tmp_path):
    assert "train split has no boxes" in yolo(tmp_path, "").summary.errors[0]


def test_validation_is_carved_from_training_images_only(tmp_path):
    files = {"classes.txt": "a\nb\n", "test/images/x.jpg": (9, 9)}
    for index in range(10):
        files |= {f"train/images/{index}.jpg": (9, 9), f"train/labels/{index}.txt": ROWS}
    dataset = open_dataset(write_files(tmp_path, files))
    train, val, test = ({sample.name for sample in dataset.samples(split)} for split in ("train", "val", "test"))
    assert (len(train), len(val), test) == (8, 2, {"x.jpg"})
    assert train | val == {f"{index}.jpg" for index in range(10)}


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_agrees_with_pillow(orientation):
    image = Image.linear_gradient("L").resize((48, 32)).rotate(20).convert("RGB")
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    image.save(file, "JPEG", exif=exif)
    expected = np.array(ImageOps.exif_transpose(Image.open(file)))
    np.testing.assert_allclose(decode(file.getvalue(), "x"), expected, atol=3)


def test_aquarium_as_it_is(real_data):
    dataset = open_dataset(str(real_data / "aquarium"))
    counts = {name: (split.images, split.boxes) for name, split in dataset.summary.splits.items()}
    assert counts == {"train": (448, 3324), "val": (127, 909), "test": (63, 582)}
    assert dataset.summary.splits["val"].boxes_per_class == [459, 155, 104, 74, 57, 27, 33]
    assert notes(dataset)["zero-size boxes dropped"] == 2
