import pytest

from aro_datasets.dataset.shards import open_dataset
from support import write_files


def xml(*objects, size="<size><width>100</width><height>50</height></size>"):
    template = (
        "<object><name>{}</name><difficult>{}</difficult><part><name>fin</name></part>"
        "<bndbox><xmin>10</xmin><ymin>5.5</ymin><xmax>{}</xmax><ymax>40</ymax></bndbox></object>"
    )
    return f"<annotation>{size}{''.join(template.format(*each) for each in objects)}</annotation>"


def voc(root, annotation, **sets):
    files = {"JPEGImages/a.jpg": (100, 50), "Annotations/a.xml": annotation}
    files |= {"JPEGImages/b.jpg": (100, 50), "Annotations/b.xml": xml(("crab", 0, 30))}
    files |= {f"ImageSets/Main/{name}.txt": text for name, text in (sets or {"train": "a", "val": "b"}).items()}
    write_files(root / "VOC2007", files)
    return open_dataset(str(root))


@pytest.mark.parametrize("save", [str, lambda text: "\ufeff" + text, lambda text: text.encode("utf-16")])
def test_boxes_classes_and_difficult_objects(tmp_path, save):
    dataset = voc(tmp_path, save(xml(("fish", 0, 60), ("crab", 1, 20), size="")))
    annotation = next(dataset.samples("train")).annotation
    assert dataset.summary.classes == ["crab", "fish"]
    assert annotation.boxes.tolist() == [[10, 5.5, 60, 40], [10, 5.5, 20, 40]]
    assert (annotation.labels.tolist(), annotation.crowd.tolist()) == ([1, 0], [False, True])
    assert dataset.summary.splits["train"].boxes == 1


def test_trainval_never_brings_validation_images_into_training(tmp_path):
    dataset = voc(tmp_path, xml(("fish", 0, 60)), trainval="a\r\nb\r\n", val="b")
    assert [sample.name for sample in dataset.samples("train")] == ["a.jpg"]


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        (xml(("fish", 0, 40), size="<size><width>50</width><height>100</height></size>"), "labelled at 50x100"),
        (xml(("fish", 0, "wide")), "object 1: needs"),
        (xml(("fish", 0, 900)), "far outside"),
        ("<annotation>", "not readable as XML"),
        ('<!DOCTYPE a [<!ENTITY e "fish">]>' + xml(("&e;", 0, 60)), "not readable as XML"),
    ],
)
def test_errors_name_the_file(tmp_path, annotation, cause):
    (error,) = voc(tmp_path, annotation).summary.errors
    assert "a.xml" in error
    assert cause in error


def test_bccd_as_it_is(real_data):
    summary = open_dataset(str(real_data / "bccd")).summary
    assert summary.classes == ["Platelets", "RBC", "WBC"]
    counts = {name: (split.images, split.boxes) for name, split in summary.splits.items()}
    assert counts == {"train": (205, 2804), "val": (87, 1137), "test": (72, 945)}
