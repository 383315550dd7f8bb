import json
import shutil

import pytest

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.errors import AroError
from aro_detector.inference.evaluation import detect_split, evaluate
from support import SMALL_MODEL, invoke

NAMES = "names: [fish, jellyfish, starfish, crab]\n"


@pytest.fixture
def folder(scenes, tmp_path):
    """Its test split is the training images, on which the model is surer. It names a class that has no box."""
    folder = shutil.copytree(scenes, tmp_path / "data")
    (folder / "data.yaml").write_text(f"train: train/images\nval: val/images\ntest: train/images\n{NAMES}")
    return folder


def test_the_threshold_is_chosen_on_validation_whichever_split_is_scored(learned, folder, monkeypatch):
    def less_sure_on_test(predictor, split):
        found = detect_split(predictor, split)
        found[:, 5] *= 0.2 if len(split.annotations) == 16 else 1  # So that it would choose a lower threshold.
        return found

    monkeypatch.setattr("aro_detector.inference.evaluation.detect_split", less_sure_on_test)
    val, test = (evaluate(learned[0], open_dataset(str(folder)), split) for split in ("val", "test"))
    assert val.map50 == pytest.approx(learned[1]["map50"])
    f1 = [sum(values) / 3 for values in zip(*(each.curves.f1_by_confidence for each in test.classes), strict=True)]
    assert test.confidence == val.confidence
    assert test.f1 == pytest.approx(f1[round(100 * val.confidence)])
    assert test.f1 < max(f1)


def test_a_rare_class_and_a_class_in_one_split_only_are_remarked_on(learned, folder):
    assert evaluate(learned[0], open_dataset(str(folder)), "test").remarks == []
    for file in folder.glob("*/labels/*.txt"):
        file.write_text("".join(row for row in file.read_text().splitlines(keepends=True) if row[0] != "2"))
    with (folder / "train/labels/0000.txt").open("a") as file:
        file.write("2 0.5 0.5 0.98 0.98")  # No detection comes near it.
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


def scored_by_command(weights, folder, *flags):
    done = invoke("eval", weights, "--data", folder, "--json", *flags)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("place", "split"), [("val", "val"), ("test", "test"), (".", "all")])
def test_a_dataset_needs_no_training_split(learned, scenes, tmp_path, place, split):
    shutil.copytree(scenes / "val", tmp_path / "data" / place)
    (tmp_path / "data/data.yaml").write_text(NAMES)
    (tmp_path / "best.pt").write_bytes(learned[0].to_bytes())
    scored = scored_by_command(tmp_path / "best.pt", tmp_path / "data")
    assert (scored["split"], scored["map50"]) == (split, pytest.approx(learned[1]["map50"]))
    if split != "val":
        assert (scored["confidence"], scored["confidence_from"]) == (0.5, "default")


@pytest.mark.parametrize("flags", [(), ("--group", r"\d\.jpg"), ("--resplit",)])
def test_weights_are_scored_on_what_their_training_held_out(scenes, tmp_path, flags):
    data = shutil.copytree(scenes if "--resplit" in flags else scenes / "train", tmp_path / "data")
    (data / "data.yaml").write_text(NAMES)
    command = "--data", data, "--out", tmp_path / "out", "--imgsz", 64, "--epochs", 1, *SMALL_MODEL
    trained = invoke("train", *command, *flags).stderr
    scored = invoke("eval", tmp_path / "out/last.pt", "--data", data)
    assert scored.stdout.startswith("val:")
    assert scored.stderr.splitlines()[0] == trained.splitlines()[0]
    assert "held out" in scored.stderr
    if "--resplit" not in flags:
        assert scored_by_command(tmp_path / "out/last.pt", data, "--split", "all")["split"] == "all"
