"""Which images, labels and classes a dataset's files come to, and what is said of the rest."""

import json

import pytest
from PIL import Image

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.decoding.file_types import IMAGE_SUFFIXES
from aro_datasets.errors import AroError
from aro_datasets.imaging.media import list_media
from aro_datasets.readers.checks import Findings
from aro_datasets.readers.discovery import list_dataset
from support import invoke, write_files

ROW = "0 .5 .5 .2 .4"
XML = (
    "<annotation><filename>a.jpg</filename><object><name>fish</name>"
    "<bndbox><xmin>4</xmin><ymin>3</ymin><xmax>6</xmax><ymax>7</ymax></bndbox></object></annotation>"
)
BOTH, NAMES = {"train": "a", "val": "b"}, {"classes.txt": "fish"}


def coco(*names):
    images = [{"id": name, "file_name": name} for name in names]
    boxes = [{"image_id": name, "category_id": 1, "bbox": [4, 3, 2, 4]} for name in names]
    return json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "fish"}]})


def pairs(image, label, content=ROW, splits=BOTH):
    files = {image.format(split) + f"{stem}.jpg": stem for split, stems in splits.items() for stem in stems}
    suffix = ".txt" if content == ROW else ".xml"
    return files | {
        label.format(split) + stem + suffix: content for split, stems in splits.items() for stem in stems
    }


PLAIN = pairs("images/{}/", "labels/{}/")


class Read:
    def __init__(self, root, files, source=""):
        write_files(root, files)
        findings = Findings()
        listing = list_dataset(root / source, findings)
        self.classes, self.errors = listing.classes, findings.errors
        self.labelled = {
            split: "".join(
                entry.image.stem
                for entry in entries
                if [[round(value, 6) for value in box.corners] for box in entry.read_boxes(10, 10)]
                == [[4, 3, 6, 7]]
            )
            for split, entries in listing.splits.items()
        }
        self.count = sum(map(len, listing.splits.values()))
        self.notes = "\n".join(f"{note.what}: {note.examples}" for note in findings.notes()).replace(str(root), "")


LAYOUTS = {
    "yolo twin of any name": pairs("images/{}/", "yolo_boxes/{}/") | NAMES,
    "yolo of any names in splits": pairs("{}/photos/", "{}/gt/") | NAMES,
    "yolo with one folder of labels": pairs("images/{}/", "labels/") | NAMES,
    "yolo with its names among them": pairs("images/{}/", "annots/") | {"annots/classes.txt": "fish"},
    "yolo in a wrapper": pairs("x/y/{}/pics/", "x/y/{}/tags/") | {"x/y/train/tags/classes.txt": "fish"},
    "yolo with a labels.txt": PLAIN | {"labels.txt": "fish"},
    "voc twin of any name": pairs("images/{}/", "annots/{}/", XML),
    "voc of any names in splits": pairs("{}/photos/", "{}/gt/", XML),
    "voc with one folder of labels": pairs("images/{}/", "Annotations/", XML),
    "voc under a names file": pairs("{}/", "{}/", XML) | NAMES,
    "voc with commented lists": pairs("photos/", "boxes/", XML)
    | {"ImageSets/Main/train.txt": "# Day one\na  # sharp\n#b", "ImageSets/Main/val.txt": "b"},
    "commented lists": PLAIN
    | {"data.yaml": "{train: t.txt, val: v.txt, names: [fish]}", "v.txt": "images/val/b.jpg"}
    | {"t.txt": "# Day one\nimages/train/a.jpg  # sharp\n# ./images/val/b.jpg\n#images/val/b.jpg"},
    "a hash in a name": pairs("#1 dive #2/{}/", "#1 dive #2/{}/")
    | {"train.txt": "#1 dive #2/train/a.jpg", "val.txt": "#1 dive #2/val/b.jpg # x", "classes.txt": "# All\nfish"},
    "stale path": pairs("x/data/{}/images/", "x/data/{}/labels/")
    | {"data.yaml": "path: C:\\me\\x\\data\ntrain: train/images\nval: val/images\nnames: [fish]"},
    "images in data.yaml": PLAIN | {"data.yaml": "{train: [images/train/a.jpg], val: /old/b.jpg, names: [fish]}"},
    "nc and a names file": PLAIN | {"reef.yaml": "{train: images/train, nc: 1}", "labels/classes.txt": "fish"},
    "coco in a sibling folder": {"pics/a.jpg": "", "pics/b.jpg": ""}
    | {"truth/train.json": coco("a.jpg"), "truth/val.json": coco("b.jpg")},
    "darknet without its training list": pairs("obj/", "obj/")
    | {"obj.data": "train = data/train.txt\nvalid = data/test.txt # held out", "obj.names": "fish"}
    | {"test.txt": "data/obj/b.jpg", "chart.png": ""},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout):
    read = Read(tmp_path, LAYOUTS[layout])
    assert (read.errors, read.labelled, read.count, read.classes) == ([], BOTH, 2, ["fish"])


def test_a_darknet_project_without_lists_is_one_split(tmp_path):
    files = {"obj.data": "classes=1\ntrain=data/train.txt\nvalid=data/test.txt", "chart.png": ""}
    read = Read(tmp_path, files | pairs("obj/", "obj/"))
    assert (read.errors, read.labelled, read.count) == ([], {"train": "ab"}, 2)


@pytest.mark.parametrize(("yaml", "classes"), [(None, "012"), ("nc: 4", "0123"), ("train: images/train", "012")])
def test_classes_without_names_are_numbered(tmp_path, yaml, classes):
    read = Read(tmp_path, PLAIN | {"labels/val/b.txt": "2" + ROW[1:]} | ({"data.yaml": yaml} if yaml else {}))
    assert (read.errors, read.labelled, read.classes) == ([], BOTH, list(classes))


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_held_out_split_alone_stays_that_split(tmp_path, split):
    only = {split: "a"}
    yolo = pairs("{}/images/", "{}/labels/", splits=only)
    layouts = [
        yolo,
        yolo | NAMES,
        yolo | {"data.yaml": f"train:\n{split}: {split}/images\nnames: [fish]"},
        yolo | {"data.yaml": "train: ../train/images\nval: ../val/images\ntest: ../test/images\nnames: [fish]"},
        pairs("{}/", "{}/", XML, only),
        pairs("{}/images/", "{}/annots/", XML, only),
        pairs("JPEGImages/", "Annotations/", XML, only) | {f"ImageSets/Main/{split}.txt": "a"},
        {f"{split}/a.jpg": "", f"{split}/_annotations.coco.json": coco("a.jpg")},
        {f"{split}/a.jpg": "", "all.json": coco(f"{split}/a.jpg")},
    ]
    for number, files in enumerate(layouts):
        read = Read(tmp_path / str(number), files)
        assert (number, read.errors, read.labelled) == (number, [], only)


def test_a_wrong_training_path_is_an_error_while_there_are_other_images(tmp_path):
    files = pairs("images/day/", "labels/day/", splits={"": "c"}) | pairs("val/", "val/", splits={"": "b"})
    assert "was not found" in Read(tmp_path, files | {"data.yaml": "{train: x, names: [fish]}"}).errors[0]


def test_labels_are_not_taken_from_another_split_or_from_predictions(tmp_path):
    files = pairs("images/{}/", "gt/{}/", splits={"train": "a"}) | {"images/val/a.jpg": "other"}
    assert Read(tmp_path / "1", files | NAMES).labelled == {"train": "a", "val": ""}
    files = PLAIN | NAMES | {"images/test/c.jpg": "", "runs/predict/c.txt": ROW}
    assert Read(tmp_path / "2", files).labelled == BOTH | {"test": ""}
    with pytest.raises(AroError, match="could both be the labels"):
        Read(tmp_path / "3", pairs("images/", "first/") | pairs("images/", "second/"))


@pytest.mark.parametrize(
    ("lists", "classes", "noted"),
    [
        ({"data.yaml": "names: [fish, crab]", "labels/val/classes.txt": "crab\nfish"}, "fish crab", "order"),
        ({"data.yaml": "names: [fish, crab]", "old.yaml": "names: [crab, fish]"}, "fish crab", "old.yaml"),
        ({"x.data": "names = x.names", "x.names": "fish", "coco.names": "person"}, "fish", "coco.names"),
        (
            {"labels/train/classes.txt": "fish", "labels/val/classes.txt": "fish\ncrab"},
            "fish crab",
            "train/classes",
        ),
        ({"classes.txt": "fish", "labels/val/classes.txt": "鱼".encode("gbk")}, "fish", "not UTF-8"),
        ({"classes.txt": "fish\ncrab", "labels.txt": "crab\nfish"}, "fish crab", "/labels.txt"),
        ({"classes.txt": "fish", "labels/val/classes.txt": "Fisch"}, "fish", "val/classes.txt"),
    ],
)
def test_class_lists_that_disagree_are_named(tmp_path, lists, classes, noted):
    read = Read(tmp_path, PLAIN | lists)
    assert (read.errors, read.classes) == ([], classes.split())
    assert noted in read.notes


def test_class_lists_in_two_orders_are_refused_unless_one_is_given(tmp_path):
    files = PLAIN | {"classes.txt": "fish\ncrab", "labels/val/_darknet.labels": "crab\nfish"}
    with pytest.raises(AroError, match=r"_darknet.labels \(crab, fish\)"):
        Read(tmp_path, files)
    assert Read(tmp_path, files, "classes.txt").classes == ["fish", "crab"]


def test_two_images_with_one_stem(tmp_path):
    files = PLAIN | NAMES | {"images/train/a.png": "other"}
    assert "a.png are different pictures with one label file" in Read(tmp_path / "1", files).errors[0]
    del files["labels/train/a.txt"]
    read = Read(tmp_path / "2", files | {"labels/train/a.jpg.txt": ROW, "labels/train/a.png.txt": ""})
    assert (read.errors, read.labelled, read.count) == ([], BOTH, 3)
    read = Read(tmp_path / "3", {"a.bmp": "other", "a.jpg": "", "a.xml": XML})
    assert (read.count, "left out: ['/a.bmp']" in read.notes) == (1, True)


@pytest.mark.parametrize(("suffix", "kind"), [(".HEIC", "HEIC"), (".cr2", "raw"), (".dcm", "DICOM")])
def test_images_of_other_types_and_their_labels_are_named(tmp_path, suffix, kind):
    for content, label in ((ROW, "c.txt"), (XML, "c.xml")):
        files = pairs("images/{}/", "labels/{}/", content)
        read = Read(
            tmp_path / label, files | {f"images/train/x/c{suffix}": "", f"labels/train/x/{label}": content}
        )
        assert (read.errors, read.count) == ([], 2)
        assert f"{kind} image is not read" in read.notes
        assert f"/labels/train/x/{label}" in read.notes
    listed = write_files(tmp_path / "coco", {f"images/c{suffix}": "x", "x.json": coco(f"c{suffix}")})
    assert kind in open_dataset(listed).summary.errors[0]


def test_a_labelled_file_of_an_unknown_type_is_named(tmp_path):
    assert "c.npy" in Read(tmp_path, PLAIN | {"images/val/c.npy": "", "labels/val/c.txt": ROW}).notes


def test_copies_and_working_files_of_a_picture_are_only_noted(tmp_path):
    write_files(tmp_path, {"a.png": (8, 8)})
    Image.open(tmp_path / "a.png").save(tmp_path / "a.bmp")
    read = Read(tmp_path, {"a.txt": ROW, "a.psd": ""})
    assert (read.errors, read.labelled) == ([], {"train": "aa"})
    assert all(name in read.notes for name in ("a.bmp", "a.psd"))


LABELME = json.dumps({"shapes": [{"label": "fish", "points": [[1, 2], [3, 4]]}], "imagePath": "a.jpg"})
FORMATS = [
    ("TensorFlow CSV", "_annotations.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,9,9,f,1,2,3,4"),
    ("CSV table of boxes", "boxes.csv", "a.jpg,1,2,3,4,fish"),
    ("LabelMe JSON", "images/a.json", LABELME),
    (
        "LabelMe XML",
        "images/a.xml",
        "<annotation><object><name>f</name><polygon><pt/></polygon></object></annotation>",
    ),
    ("CVAT XML", "annotations.xml", '<annotations><image name="a.jpg"/></annotations>'),
    ("CVAT XML", "annotations/default.xml", '<annotations><image name="a.jpg"/></annotations>'),
    ("CreateML", "x.json", '[{"image": "a.jpg", "annotations": [{"label": "f", "coordinates": {"x": 1}}]}]'),
    ("Label Studio", "x.json", '[{"annotations": [{"result": [{"from_name": "label"}]}]}]'),
    ("VIA", "via.json", '{"a.jpg1": {"regions": [{"shape_attributes": {}}]}}'),
    ("Supervisely", "ann/a.jpg.json", '{"objects": [{"classTitle": "fish"}]}'),
    ("Hugging Face", "metadata.jsonl", '{"file_name": "a.jpg", "objects": {"categories": [0]}}'),
    ("DOTA", "labelTxt/a.txt", "1 1 8 1 8 8 1 8 fish 0"),
    ("DOTA", "labels/a.txt", "imagesource:GoogleEarth\ngsd:0.1\n1 1 8 1 8 8 1 8 fish 0"),
    ("KITTI", "label_2/a.txt", "Car 0.00 0 -1.58 587.0 173.3 614.1 200.1 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n"),
    ("VisDrone", "annotations/a.txt", "684,8,273,116,0,0,0,0\n"),
    ("MOTChallenge", "gt/gt.txt", "1,1,912,484,97,109,0,7,1\n"),
    ("Keras YOLO", "_annotations.txt", "a.jpg 1,2,30,40,0"),
    ("TFRecord", "train.tfrecord-00000-of-00002", "x"),
]


@pytest.mark.parametrize("beside", [{}, NAMES])
@pytest.mark.parametrize(("name", "file", "content"), FORMATS)
def test_labels_in_other_formats_are_named(tmp_path, name, file, content, beside):
    with pytest.raises(AroError, match=f"{name}.* not read. Export"):
        raise AroError(" ".join(Read(tmp_path, {"images/a.jpg": "", file: content} | beside).errors))


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        (["set.zip"], "set.zip", "zip archive. Unpack"),
        (["set.tar.gz"], "", "tar archive"),
        (["dive.MP4"], "dive.MP4", "is a video"),
        (["a.heic"], "", "HEIC image, which is not read"),
        (["train/cod/a.jpg", "train/eel/b.jpg"], "", "classification"),
        (["images/a.jpg", "masks/a.png"], "", "segmentation masks"),
        (["images/a.jpg", "images/a.txt"], "", "no format that is read"),
        (["images/a.jpg"], "", "and no labels"),
        (["classes.txt", "images/a.jpg", "masks/a.png"], "", "segmentation masks"),
        (["classes.txt", "images.zip"], "", "zip archive"),
    ],
)
def test_other_inputs_are_named(tmp_path, files, source, message):
    with pytest.raises(AroError, match=message):
        raise AroError(" ".join(Read(tmp_path, dict.fromkeys(files, "A fish."), source).errors))


def test_another_format_is_named_when_given_or_mixed_in(tmp_path):
    with pytest.raises(AroError, match="LabelMe"):
        Read(tmp_path / "1", {"a.json": LABELME}, "a.json")
    assert "LabelMe" in Read(tmp_path / "2", PLAIN | {"images/val/c.jpg": "", "images/val/c.json": LABELME}).notes
    files = pairs("{}/", "{}/", XML, {"train": "a"}) | {"val/a.jpg": "", "val/a.json": LABELME}
    assert "LabelMe" in Read(tmp_path / "3", files).notes


@pytest.mark.parametrize("labels", [NAMES | {"labels/a.txt": ROW}, {"annotations/a.xml": XML}])
def test_companions_of_the_images_are_no_part_of_a_dataset(tmp_path, labels):
    images = {"images/a.jpg": (10, 10), "images/cam.rgb/b.png": (10, 10)}
    others = {"images/a_depth.pgm": b"P5 1 1 255 \0", "images/work.psd": "8BPS", "images/cube.hdr": "ENVI"}
    write_files(tmp_path, labels | images | others)
    listing = list_dataset(tmp_path, findings := Findings())
    assert [entry.image.name for entry in listing.splits["train"]] == ["a.jpg", "b.png"]
    assert [note.count for note in findings.notes() if "no labelled image" in note.what] == [2]


def test_an_envi_header_is_no_image_but_a_radiance_file_is(tmp_path):
    files = {"a.hdr": "ENVI", "a.ppm": (10, 10), "b.hdr": (10, 10), "c.ppm": (10, 10), "a.txt": ROW, "b.txt": ROW}
    write_files(tmp_path, NAMES | files)
    listed = [entry.image for entry in list_dataset(tmp_path, Findings()).splits["train"]]
    media = [each.path for each in list_media(tmp_path, IMAGE_SUFFIXES, tmp_path / "out")]
    assert listed == media == [tmp_path / name for name in ("a.ppm", "b.hdr", "c.ppm")]


def test_a_yolo_copy_that_is_left_out_is_named(tmp_path):
    files = {f"{n}.jpg": (10, 10) for n in range(3)} | {f"{n}.txt": ROW for n in range(3)}
    invoke("data", "yolo", write_files(tmp_path / "reef", NAMES | files), tmp_path / "copy")

    def named(folder):
        return [note.examples for note in open_dataset(str(folder)).summary.notes if "data yolo" in note.what]

    assert named(tmp_path) == [[str((tmp_path / "copy").resolve())]]
    assert named(tmp_path / "copy") == named(tmp_path / "reef") == []


def test_a_jpeg_copy_of_a_detailed_picture_is_the_same_picture(tmp_path):
    write_files(tmp_path, NAMES | {"a.png": (64, 64), "a.txt": ROW})
    with Image.open(tmp_path / "a.png") as image:
        grey = image.convert("L")
    grey.save(tmp_path / "a.png")
    grey.save(tmp_path / "a.jpg", quality=50)
    list_dataset(tmp_path, findings := Findings())
    assert not findings.errors
