"""The same three images, labelled in each format and layout, give the same boxes."""

import io
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from aro_datasets.dataset.shards import open_dataset, write_shards
from aro_datasets.errors import AroError
from aro_datasets.images import decode
from aro_datasets.storage.store import FolderStore
from support import invoke, write_files

SIZE = (40, 20)
TRUTH = {
    "a": ("train", "fish", [4, 2, 20, 10]),
    "b": ("train", "crab", [0, 0, 8, 20]),
    "ü": ("val", "crab", [10, 5, 30, 15]),
}
NAMES = "fish\ncrab\n"


def row(stem, classes=("fish", "crab")):
    _, name, (left, top, right, bottom) = TRUTH[stem]
    box = (left + right) / 80, (top + bottom) / 40, (right - left) / 40, (bottom - top) / 20
    return " ".join(map(str, [classes.index(name), *box]))


def xml(stem):
    _, name, corners = TRUTH[stem]
    box = "".join(
        f"<{tag}>{value}.0</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    )
    return f"<annotation><object><name>{name}</name><bndbox>{box}</bndbox></object></annotation>"


def coco(stems, ids=None, name="{stem}.png", **more):
    ids = ids or {"fish": 1, "crab": 2}
    images, annotations = [], []
    for number, stem in enumerate(stems):
        split, label, (left, top, right, bottom) = TRUTH[stem]
        images.append({"id": number, "file_name": name.format(stem=stem, split=split), "width": 40, "height": 20})
        annotations.append(
            {"image_id": number, "category_id": ids[label], "bbox": [left, top, right - left, bottom - top]}
        )
    categories = [{"id": id_, "name": label} for label, id_ in ids.items()]
    return json.dumps(
        {"images": images, "annotations": annotations, "categories": categories} | more, ensure_ascii=False
    )


def each(pattern, content=lambda stem: SIZE, **renamed):
    return {
        pattern.format(stem=stem, split=renamed.get(split, split)): content(stem)
        for stem, (split, *_) in TRUTH.items()
    }


def beside(folder, **renamed):
    return each(folder + "{stem}.png", **renamed) | each(folder + "{stem}.txt", row, **renamed)


LAYOUTS = {
    "darknet": beside("obj/")
    | {
        "obj.names": NAMES,
        "obj.data": "classes = 2\ntrain = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names",
    }
    | {"train.txt": "data/obj/a.png\ndata/obj/b.png", "test.txt": "C:\\darknet\\data\\OBJ\\ü.png"},
    "darknet with lists alone": beside("pictures/")
    | {"reef.names": NAMES, "train.txt": "/old/a.png\n/old/b.png", "valid.txt": "ü.png"},
    "roboflow darknet": beside("{split}/", val="valid")
    | {"train/_darknet.labels": NAMES, "valid/_darknet.labels": NAMES},
    "labelimg": each("Imgs/{split}/{stem}.PNG")
    | each("Label/{split}/{stem}.TXT", row)
    | {"Label/train/classes.txt": NAMES},
    "labels apart": each("{split}2017/{stem}.png")
    | each("labels/{split}2017/{stem}.txt", row)
    | {"classes.txt": NAMES},
    "stale yaml": each("{split}/Images/{stem}.png", val="Valid")
    | each("{split}/Labels/{stem}.txt", row, val="Valid")
    | {
        "data.yaml": "train: /content/x/train/images\nval: ../val/images\nnames: {0: fish, 1: crab}",
        "notes.json": "{}",
    },
    "coco": each("{split}2017/{stem}.png")
    | {"annotations/instances_train2017.json": coco("ab"), "annotations/instances_val2017.json": coco("ü")}
    | {"annotations/captions_val2017.json": coco("ü"), "classes.txt": NAMES},
    "roboflow coco": each("{split}/{stem}.png", val="valid")
    | {"train/_annotations.coco.json": coco("ab", {"reef": 0, "fish": 1, "crab": 2})}
    | {"valid/_annotations.coco.json": "\ufeff" + coco("ü", {"crab": 0, "fish": 90})},
    "one coco file": each("images/{split}/{stem}.png")
    | {"all.json": coco("abü", {"fish": 7, "crab": 30}, "D:\\x\\{split}\\{stem}.png")},
    "coco in utf-16": each("img/{stem}.png") | {"Train.JSON": coco("ab").encode("utf-16"), "val.json": coco("ü")},
    "roboflow voc": each("{split}/{stem}.png", val="valid") | each("{split}/{stem}.xml", xml, val="valid"),
    "voc by folder": each("images/{split}/{stem}.png") | each("Annotations/{split}/{stem}.xml", xml),
    "several roots": {"2021/dive/a.png": SIZE, "2021/dive/a.xml": xml("a"), "2022/classes.txt": "crab\nfish"}
    | {"2022/train/b.png": SIZE, "2022/train/b.txt": row("b", ("crab", "fish"))}
    | {"2022/val/ü.png": SIZE, "2022/val/ü.txt": row("ü", ("crab", "fish"))},
}


def boxes_of(dataset):
    return {
        sample.name[0]: (split, dataset.summary.classes[label], box.round(3).tolist())
        for split in dataset.summary.splits
        for sample in dataset.samples(split)
        for label, box in zip(sample.annotation.labels, sample.annotation.boxes, strict=True)
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_boxes(tmp_path, layout):
    dataset = open_dataset(
        write_files(tmp_path / "données", LAYOUTS[layout] | {".DS_Store": "x", "README.txt": "Hi"})
    )
    assert boxes_of(dataset) == TRUTH
    assert (sorted(dataset.summary.classes), dataset.summary.image_count) == (["crab", "fish"], 3)
    assert invoke("data", "yolo", dataset.location, tmp_path / "yolo").exit_code == 0
    rewritten = open_dataset(str(tmp_path / "yolo"))
    assert rewritten.summary.splits == dataset.summary.splits
    assert boxes_of(rewritten)["0"] == TRUTH["ü"]


@pytest.mark.parametrize("layout", ["darknet", "coco", "voc by folder"])
def test_images_copied_from_macos_are_matched_with_their_labels(tmp_path, layout):
    files = {name.replace("ü.png", "u\u0308.png"): content for name, content in LAYOUTS[layout].items()}
    assert boxes_of(open_dataset(write_files(tmp_path, files)))["u"] == TRUTH["ü"]


def test_coco_ids_are_kept_with_the_shards_and_crowds_are_not_counted(tmp_path):
    document = json.loads(coco("abü", {"crab": 30, "fish": 7}))
    document["annotations"] += [
        {"image_id": 0, "category_id": 7, "bbox": [0, 0, 9, 9], "iscrowd": 1},
        {"image_id": "1", "category_id": 7.0, "bbox": [], "segmentation": [[1, 2, 9, 3, 5, 8]]},
    ]
    write_files(tmp_path, each("images/{stem}.png") | {"annotations/x.json": json.dumps(document)})
    dataset = write_shards(open_dataset(str(tmp_path / "annotations/x.json")), FolderStore(tmp_path / "shards"))
    summary = open_dataset(dataset.location).summary
    assert (summary.classes, summary.category_ids) == (["fish", "crab"], [7, 30])
    assert [split.images for split in summary.splits.values()] == [2, 1]
    found = {each.name: each.annotation for split in summary.splits for each in dataset.samples(split)}
    assert (found["a.png"].crowd.tolist(), found["b.png"].boxes[1].tolist()) == ([False, True], [1, 2, 9, 8])
    assert sum(split.boxes for split in summary.splits.values()) == 4


def test_a_coco_image_is_never_taken_from_another_split(tmp_path):
    files = {"train/a.png": SIZE, "train/b.png": SIZE, "val/a.png": SIZE}
    dataset = open_dataset(write_files(tmp_path, files | {"train.json": coco("ab"), "val.json": coco("ab")}))
    assert dataset.summary.errors == [f"{tmp_path}/val.json: images[1]: b.png was not found."]


def test_all_of_a_coco_files_errors_come_in_one_pass(tmp_path):
    document = json.loads(coco("abü"))
    document["images"][0]["width"] = 80
    document["annotations"][1]["category_id"] = 5
    document["annotations"].append({"image_id": 2, "category_id": 1, "bbox": [1, 2]})
    files = each("{stem}.png") | {"ü.png": b"not an image", "x.json": json.dumps(document)}
    errors = "\n".join(open_dataset(write_files(tmp_path, files)).summary.errors)
    for expected in (
        "images[0] (a.png): labelled at 80x20",
        "annotations[1]: category 5",
        "annotations[3]",
        "ü.png: not a",
    ):
        assert expected in errors


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 30_000, 30_000, 8, 2, 0, 0, 0)
    chunks = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in (header, b"IDAT")
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"x.json": coco("ab")[:-9]}, "x.json:1: not valid JSON"),
        ({"x.json": coco("ab", info=0).replace('"info": 0', '"info": ' + "[" * 100_000)}, "nested too deeply"),
        ({"x.json": coco("ab"), "y.json": coco("ab")}, "could both be"),
        (
            {"x.json": coco("ab").replace("[4, 2, 16, 8]", "[0.1, 0.1, 0.2, 0.2]").replace("8, 20]", "0.5, 1]")},
            "fractions",
        ),
        ({"x.json": coco("ab"), "a.png": huge_png()}, "limit of 170 megapixels"),
        ({"data.yaml": "names: " + "[" * 200 + "]" * 200}, "limit of 64 levels"),
        ({"data.yaml": "names: [fish]\nmosaic: 0.5"}, "`mosaic` is a hyperparameter"),
        ({"classes.txt": NAMES, "a.txt": " " * (17 << 20)}, "16 MiB limit"),
        ({"classes.txt": NAMES, "deep/" * 40 + "c.png": SIZE}, "limit of 32"),
        ({"train/classes.txt": NAMES, "val/classes.txt": "crab\nfish"}, "different classes"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, files, message):
    with pytest.raises(AroError, match=message):
        open_dataset(write_files(tmp_path, {"a.png": SIZE, "b.png": SIZE} | files)).refuse_errors()


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_agrees_with_pillow(form, orientation):
    pixels = np.zeros((32, 48, 3), np.uint8)
    pixels[:8, :16] = 255
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(file, form, exif=exif, quality=100) if form != "TIFF" else Image.fromarray(
        pixels
    ).save(file, form, exif=exif)
    upright = np.array(ImageOps.exif_transpose(Image.open(file)).convert("RGB"))
    np.testing.assert_allclose(decode(file.getvalue(), "image"), upright, atol=20)


@pytest.mark.parametrize(
    ("mode", "value"), [("L", 200), ("LA", (200, 9)), ("RGBA", (200, 200, 200, 9)), ("I;16", 200 * 257)]
)
def test_grey_alpha_and_16_bit_images_become_rgb(mode, value):
    Image.new(mode, SIZE, value).save(file := io.BytesIO(), "PNG")
    np.testing.assert_array_equal(decode(file.getvalue(), "image"), np.full((20, 40, 3), 200))


def test_inspect_finds_leaks_and_absent_classes_and_draws(tmp_path):
    write_files(tmp_path, beside("{split}/") | {"classes.txt": "$fish_{$\ncrab"})
    write_files(tmp_path, {"test/copy.png": (tmp_path / "val/ü.png").read_bytes()})
    shown = invoke("data", "inspect", tmp_path, "--plots", tmp_path / "plots").stdout
    assert "Test images that are validation images too" in shown
    assert "absent from val, which do not count in the fitness: 1\n  $fish_{$" in shown
    assert [Image.open(tmp_path / "plots" / name).width for name in ("labels.png", "samples.jpg")] == [1210, 1920]
