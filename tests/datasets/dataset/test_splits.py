"""Carved splits and leaks. The truth is which clip and frame each image was made from."""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from aro_cluster.driver.creation import create_or_reopen
from aro_cluster.trainers.specs import load_spec
from aro_datasets.dataset import thumbnails
from aro_datasets.dataset.file_names import names_of
from aro_datasets.dataset.shards import open_dataset
from aro_datasets.dataset.splits import Splitter
from aro_datasets.errors import AroError
from aro_datasets.schema import Splitting
from aro_datasets.storage.store import open_store
from support import PAPER, SMALL_MODEL, invoke, new_run


def texture(seed, width=96, height=64):
    coarse = np.random.default_rng(seed).integers(0, 255, (height // 8, width // 8, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def clip(seed, frames, speed=2):
    """A camera that pans along a reef."""
    reef = texture(seed, 96 + 8 * (frames * speed // 8 + 1))
    return [reef[:, speed * frame :][:, :96] for frame in range(frames)]


def hashed(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def write(folder, images, labels=lambda name: [0], classes=1):
    for name, pixels in images.items():
        path = folder / f"{name}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), pixels)
        path.with_suffix(".txt").write_text("".join(f"{label} 0.5 0.5 0.2 0.2\n" for label in labels(name)))
    (folder / "classes.txt").write_text("".join(f"class{label}\n" for label in range(classes)))
    return str(folder)


def stems(dataset, split):
    return {sample.name.removesuffix(".jpg") for sample in dataset.samples(split)}


NAMINGS = {
    "by tape": lambda video, frame: f"tape{video}_{frame}",
    "by word": lambda video, frame: f"{'abcdefghij'[video]}reef-{frame:03d}",
    "one count": lambda video, frame: f"{1000 * video + frame:06d}",
    "by time": lambda video, frame: f"2024-05-{video + 1:02d}T10-{(50 + frame) // 60:02d}-{(50 + frame) % 60:02d}",
    "roboflow": lambda video, frame: f"GX{video}_mp4-{frame}_jpg.rf.{hashed(video, frame)}",
    "hashed": hashed,
}


@pytest.mark.parametrize("naming", NAMINGS)
@pytest.mark.parametrize("lengths", [[20, 45, 30, 12, 25, 33, 18], [40, 40, 40], [70, 30]])
def test_whole_clips_are_held_out(tmp_path, naming, lengths):
    clips = [
        {NAMINGS[naming](video, at): each for at, each in enumerate(clip(video, length))}
        for video, length in enumerate(lengths)
    ]
    dataset = open_dataset(write(tmp_path, {name: pixels for each in clips for name, pixels in each.items()}))
    val = stems(dataset, "val")
    assert all(val >= set(each) or not val & set(each) for each in clips)
    assert 0.12 < len(val) / sum(lengths) < 0.34
    assert len(val | stems(dataset, "train")) == sum(lengths)
    assert dataset.summary.leaks == []


@pytest.mark.parametrize("naming", ["by tape", "hashed"])
def test_a_single_video_is_cut_in_few_places(tmp_path, naming):
    names = [NAMINGS[naming](0, frame) for frame in range(250)]
    val = stems(open_dataset(write(tmp_path, dict(zip(names, clip(0, 250), strict=True)))), "val")
    assert np.count_nonzero(np.diff([name in val for name in names])) <= 0.05 * len(val)
    assert 30 <= len(val) <= 75


def test_names_alone_keep_a_video_together_and_so_do_folders(tmp_path):
    images = {
        f"{'abcd'[dive]}/frame{frame}{'abcd'[dive]}": texture(100 * dive + frame)
        for dive in range(4)
        for frame in range(10)
    }
    val = stems(open_dataset(write(tmp_path, images)), "val")
    assert (len(val), len({name[-1] for name in val})) == (10, 1)


def test_copies_stay_with_their_source(tmp_path):
    families = []
    for number in range(30):
        photo, other = texture(number), texture(100 + number)
        families += [
            {f"{hashed(number)}_jpg.rf.{hashed(number, turn)}": np.rot90(photo, turn) for turn in range(3)},
            {
                hashed(number, "itself"): other,
                hashed(number, "mirrored"): other[:, ::-1],
                hashed(number, "larger and darker"): cv2.resize(other, (400, 300)) // 2,
            },
        ]
    val = stems(open_dataset(write(tmp_path, {k: v for each in families for k, v in each.items()})), "val")
    assert all(val >= set(each) or not val & set(each) for each in families)
    assert len(val) == 36


@pytest.mark.parametrize("seed", range(4))
def test_unrelated_photographs_give_a_fifth_with_each_class_on_both_sides(tmp_path, seed):
    random = np.random.default_rng(seed)
    labels = random.permutation([0] * 80 + [1] * 30 + [2, 2, 3, 3, 4, 4, 4, 5, 5, 6])
    bars = {f"IMG_{number}": np.pad(texture([seed, number]), ((16, 16), (0, 0), (0, 0))) for number in range(120)}
    summary = open_dataset(write(tmp_path, bars, lambda name: [labels[int(name[4:])]], 7)).summary
    assert (summary.splits["val"].images, summary.leaks) == (24, [])
    assert all(summary.splits["train"].boxes_per_class)
    assert list(map(bool, summary.splits["val"].boxes_per_class)) == [True] * 6 + [False]


def test_a_class_with_a_video_of_its_own_is_never_taken_from_training(tmp_path):
    images = {f"dive{video}_{at}": each for video in range(3) for at, each in enumerate(clip(video, 100))}
    splits = open_dataset(write(tmp_path, images, lambda name: [int(name[4])], 3)).summary.splits
    assert min(splits["train"].boxes_per_class) >= 60
    assert all(splits["val"].boxes_per_class)


def test_the_split_depends_on_the_images_and_not_on_their_place(tmp_path):
    first = write(
        tmp_path / "first", {f"{video}_{at}": each for video in range(9) for at, each in enumerate(clip(video, 9))}
    )
    second = shutil.copytree(first, tmp_path / "train" / "elsewhere 2")
    assert open_dataset(first).summary.fingerprint == open_dataset(str(second)).summary.fingerprint


def test_near_duplicates_are_found_among_too_many_images_to_compare_all(tmp_path, monkeypatch):
    monkeypatch.setattr(thumbnails, "_PAIRS_A_PASS", 1)
    monkeypatch.setattr(thumbnails, "_SMALLEST_BLOCK", 32)
    images = {hashed(number, shade): texture(number) // shade for number in range(200) for shade in (1, 2)}
    val = stems(open_dataset(write(tmp_path, images)), "val")
    assert all((hashed(number, 1) in val) == (hashed(number, 2) in val) for number in range(200))
    assert len(val) == 80


@pytest.fixture
def leaky(tmp_path):
    """Ten clips, whose frames were dealt out in turn."""
    splits = ["train", "train", "val", "train", "test", "train"]
    images = {
        f"{splits[at % 6]}/tape{video}_{at}": each
        for video in range(10)
        for at, each in enumerate(clip(video, 12))
    }
    return write(tmp_path / "leaky", images)


def test_the_users_leaks_are_counted_and_resplit_ends_them(leaky, tmp_path):
    found = json.loads(invoke("data", "inspect", leaky, "--json").stdout)
    assert found["leaks"][0].startswith("20 of 20 validation images (100%) have")
    assert found["leaks"][1].startswith("20 of 20 test images (100%) have")
    assert "--resplit" in found["leaks"][-1]
    assert found["leaks"][0] in invoke("data", "inspect", leaky).stdout
    assert found["leaks"][0] in invoke("data", "shard", leaky, tmp_path / "as it is").stderr

    invoke("data", "shard", leaky, tmp_path / "shards", "--resplit")
    shards = open_dataset(str(tmp_path / "shards"), splitting=Splitting(resplit=True))
    tapes = [{name.split("_")[0] for name in stems(shards, split)} for split in ("train", "val", "test")]
    assert list(map(len, tapes)) == [6, 2, 2]
    assert (shards.summary.image_count, shards.summary.leaks) == (120, [])
    with pytest.raises(AroError, match="keep their splits"):
        open_dataset(str(tmp_path / "as it is"), splitting=Splitting(resplit=True))


def test_other_videos_under_the_same_names_are_no_leak(tmp_path):
    images = {
        f"{split}/frame{at}": each
        for seed, split in enumerate(["train", "val"])
        for at, each in enumerate(clip(seed, 30))
    }
    assert open_dataset(write(tmp_path, images)).summary.leaks == []


@pytest.mark.parametrize("pattern", [r"^\d+-([a-e])", r"-[a-e]$|-[a-e]\.", r"^site-(\w)/"])
def test_group_names_the_groups_outright(tmp_path, pattern):
    images = {f"site-{'abcde'[at % 5]}/{at}-{'abcde'[at % 5]}": each for at, each in enumerate(clip(0, 50))}
    val = stems(open_dataset(write(tmp_path, images), splitting=Splitting(pattern)), "val")
    assert (len(val), len({name[-1] for name in val})) == (10, 1)


def test_group_also_measures_the_users_own_splits(leaky):
    assert open_dataset(leaky, splitting=Splitting(r"_\d+")).summary.leaks == []
    assert open_dataset(leaky, splitting=Splitting(r"tape\d")).summary.leaks[0].startswith("20 of 20 validation")


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("(", "not a regular expression"), ("dive", "matches no image"), ("tape", "too few groups")],
)
def test_a_useless_group_is_refused(leaky, pattern, cause):
    with pytest.raises(AroError, match=cause):
        open_dataset(leaky, splitting=Splitting(pattern, resplit=True))


def test_a_run_and_a_training_that_were_split_by_hash_keep_their_split(tmp_path, monkeypatch):
    data = write(
        tmp_path / "data",
        {f"tape{video}_{at}": each for video in range(5) for at, each in enumerate(clip(video, 6))},
    )
    train = "train", "--data", data, "--out", tmp_path / "out", "--imgsz", 64, "--epochs", 1, *SMALL_MODEL
    with monkeypatch.context() as before:
        before.setattr(Splitter, "split", lambda self, *_: self.split_by_hash())
        old = open_dataset(data)
        new_run(old, tmp_path / "run")
        assert invoke(*train).exit_code == 0
    by_hash = sorted(
        (tmp_path / "data").glob("*.jpg"), key=lambda path: hashlib.sha256(path.read_bytes()).digest()
    )
    assert stems(old, "val") == {path.stem for path in by_hash[:6]} != stems(open_dataset(data), "val")

    opened = create_or_reopen(
        load_spec(None, PAPER | {"epochs": 3}), open_dataset(data), open_store(str(tmp_path / "run"))
    )
    assert opened.shards == opened.run.shards
    assert stems(open_dataset(str(tmp_path / "run/data")), "val") == stems(old, "val")
    assert invoke(*train).exit_code == 0


@pytest.mark.parametrize(
    "naming",
    [
        lambda video, frame: f"{hashed(video, frame)[:8]}-{'abcde'[video]}_frame_{frame}",
        lambda video, frame: f"dive{video}_{frame}_{hashed(video, frame)}",
        lambda video, frame: f"{hashed(video)}_frame_{frame}",
        lambda video, frame: f"frame_{frame:04d}_cam{video}",
        lambda video, frame: f"{'abcde'[video]}_heic.rf.Zq{hashed(video, frame)[:18]}",
        lambda video, frame: f"{'abcde'[video]}_jpg.rf.{hashed(video, frame)}_tile",
    ],
)
def test_names_tell_what_is_related_whatever_tools_add_to_them(tmp_path, naming):
    videos = {naming(video, frame): video for video in range(5) for frame in range(8)}
    val = stems(open_dataset(write(tmp_path, {name: texture(at) for at, name in enumerate(videos)})), "val")
    assert len(val) == 8
    assert len({videos[name] for name in val}) == 1


def test_a_date_after_rf_is_no_roboflow_hash():
    assert not names_of([Path("scan_rf_20240101.jpg")])[0].is_copy


def test_a_group_expression_with_a_slash_is_for_the_path(tmp_path):
    images = {f"{'abcde'[at // 6]}/{hashed(at)}": texture(at) for at in range(30)}
    val = stems(open_dataset(write(tmp_path, images), splitting=Splitting("^[^/]+")), "val")
    assert len({name[0] for name in images if name[2:] in val}) == 1


def test_resplit_does_not_train_on_a_test_split_whose_labels_are_withheld(tmp_path):
    images = {
        f"{split}/{split}{at}": texture(10 * len(split) + at) for split in ("train", "test") for at in range(10)
    }
    folder = write(tmp_path, images, lambda name: [0] * name.startswith("train"))
    dataset = open_dataset(folder, splitting=Splitting(resplit=True))
    assert stems(dataset, "test") == {f"test{at}" for at in range(10)}
    assert [dataset.summary.splits[split].boxes for split in ("train", "val")] == [8, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems refuse such names")
def test_names_that_are_not_unicode_can_be_reported(tmp_path):
    write(tmp_path, {f"a{at}": texture(at) for at in range(5)})
    for path in list(tmp_path.glob("a*")):
        path.rename(path.with_name(f"\udce9{path.name}"))
    assert json.loads(invoke("data", "inspect", tmp_path, "--json").stdout)["splits"]["val"]["images"] == 1
    (tmp_path / "\udce9.jpg").write_text("damaged")
    assert json.loads(invoke("data", "inspect", tmp_path, "--json").stdout)["errors"]


@pytest.mark.parametrize("splitting", [Splitting(), Splitting(resplit=True), Splitting(group=r"\d+")])
@pytest.mark.parametrize(("labelled", "remedy"), [({"photo3"}, "too few images (1)"), (set(), "Each label file")])
def test_the_remedy_for_a_carved_split_without_boxes_fits_the_cause(tmp_path, splitting, labelled, remedy):
    images = {f"photo{seed}": texture(seed) for seed in range(10)}
    source = write(tmp_path, images, lambda name: [0] * (name in labelled))
    errors = open_dataset(source, splitting=splitting).summary.errors
    assert errors
    assert all(remedy in error for error in errors)
