import shutil

import pytest

from aro_datasets.errors import AroError
from aro_datasets.shards import open_dataset
from aro_detector.evaluation import evaluate

NAMES = "names: [fish, jellyfish, starfish, crab]\n"


@pytest.fixture
def folder(scenes, tmp_path):
    """Its test split is the training images, on which the model is surer. It names a class that has no box."""
    folder = shutil.copytree(scenes, tmp_path / "data")
    (folder / "data.yaml").write_text(f"train: train/images\nval: val/images\ntest: train/images\n{NAMES}")
    return folder


def test_the_threshold_is_chosen_on_validation_whichever_split_is_scored(learned, folder):
    val, test = (evaluate(learned[0], open_dataset(str(folder)), split) for split in ("val", "test"))
    assert val.map50 == pytest.approx(learned[1]["map50"])
    f1 = [sum(values) / 3 for values in zip(*(each.curves.f1_by_confidence for each in test.classes), strict=True)]
    assert test.confidence == val.confidence
    assert test.f1 == pytest.approx(f1[round(100 * val.confidence)])
    assert test.f1 < max(f1)


def test_a_rare_class_and_a_class_in_one_split_only_are_remarked_on(learned, folder):
    def keep_starfish(split, most):
        for file in sorted((folder / split / "labels").iterdir()):
            rows = file.read_text().splitlines()
            starfish = [row for row in rows if row[0] == "2"][:most]
            most -= len(starfish)
            file.write_text("\n".join([row for row in rows if row[0] != "2"] + starfish))

    assert evaluate(learned[0], open_dataset(str(folder)), "test").remarks == []
    keep_starfish("val", 0)
    keep_starfish("train", 1)
    scored = evaluate(learned[0], open_dataset(str(folder)), "test")
    others = (scored.classes[0].map50_95 + scored.classes[1].map50_95) / 2
    assert scored.remarks == [
        f"Classes with few boxes sway the mean: starfish (1). Without them, mAP50-95 is {others:.4f}.",
        "The means of test and val are over different classes. Only one has boxes of starfish.",
    ]


def test_boxes_of_a_class_that_the_model_lacks_are_refused(learned, folder):
    (folder / "val/labels/0000.txt").write_text("3 0.5 0.5 0.2 0.2")
    with pytest.raises(AroError, match="not trained on crab"):
        evaluate(learned[0], open_dataset(str(folder)))
