"""We delete and overwrite only what we wrote, and never read it back as data."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aro_cluster.run.checkpoints import prune
from aro_datasets.dataset import yolo_folder
from aro_datasets.dataset.shards import open_dataset
from aro_datasets.errors import AroError
from aro_datasets.imaging.media import list_media
from aro_datasets.imaging.predictions import Prediction, write_coco
from aro_datasets.storage.cache import make_room
from aro_datasets.storage.markers import DEMO_MARKER, DEMO_NOTICE
from aro_datasets.storage.outputs import OutputFolder
from aro_datasets.storage.store import FolderStore
from aro_datasets.synthetic import generate
from support import ToyTrainer, invoke, new_run, play, write_files


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file()}


def summary(folder):
    found = open_dataset(str(folder)).summary
    assert not found.errors
    return found.image_count, found.fingerprint


@pytest.fixture(params=["flat", "nested"])
def reef(request, tmp_path):
    content = {f"{n}.jpg": (32, 32) for n in range(5)} | {f"{n}.txt": "0 .5 .5 .4 .4" for n in range(5)}
    write_files(tmp_path / "reef" / ("dive" * (request.param == "nested")), content | {"classes.txt": "fish"})
    return tmp_path / "reef"


def predict(source, out):
    media = list_media(source, frozenset({".jpg"}), out)
    with OutputFolder(out, "predict") as folder:
        for each in media:
            shutil.copy(each.path, folder.place(f"drawn/{each.name}"))
        found = [Prediction(each.name, None, (32, 32), np.array([[1, 1, 9, 9, 0.9, 0]])) for each in media]
        write_coco(folder.place("predictions.json"), found, ["fish"])
    return len(media)


def test_eviction_takes_only_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("ARO_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("ARO_CACHE_LIMIT", "0")
    key = "a" * 64
    theirs = {"thesis/one.txt", "scan.parquet", f"{key}.jpg", f"{key}.pt.bak", f"{key}/inside"}
    ours = {f"{key}{end}" for end in (".parquet", ".pt", ".zip", ".yaml", "-64.decoded1", ".yolo1/data.yaml")}
    write_files(tmp_path / "objects", dict.fromkeys(theirs | ours, "x"))
    make_room(0)
    assert files(tmp_path / "objects") == theirs


def test_pruning_takes_only_checkpoints_and_weights(tmp_path):
    kept = {"000000.onnx", "000000.pt.bak", "000000.pt", "1.pt", "000001"}
    write_files(tmp_path / "checkpoints", dict.fromkeys(kept | {"000000.bin", "000001.pt"}, "x"))
    prune(FolderStore(tmp_path), {0, 1}, [0])
    assert files(tmp_path / "checkpoints") == kept


def test_outputs_inside_a_dataset_are_no_part_of_it(reef):
    before = summary(reef)
    for _ in range(2):
        for command in (
            ["data", "yolo", reef, reef / "yolo"],
            ["data", "shard", reef, reef / "shards"],
            ["enhance", reef, "--out", reef / "images"],
            ["data", "inspect", reef, "--plots", reef],
        ):
            assert invoke(*command).exit_code == 0
        assert predict(reef, reef / "val") == predict(reef, reef / "more/predictions") == 5
    write_files(reef, {"yolo/notes.md": "x", "val/notes.md": "x", f"demo/{DEMO_MARKER}": DEMO_NOTICE})
    generate(reef / "demo/images", 2, 2)
    play(new_run(open_dataset(str(reef)), reef / "run", budget=2), ToyTrainer(reef.parent / "log"))
    for form in ("aro", "json"):
        name = "best.json" if form == "json" else "best.yaml"
        assert invoke("export", reef / "run", "--format", form, "-o", reef / name).exit_code == 0
    assert summary(reef) == before
    assert summary(reef / "yolo")[0] == 5


def test_a_functions_files_and_the_cache_are_no_part_of_a_dataset(reef, monkeypatch):
    before = summary(reef)
    monkeypatch.setenv("ARO_CACHE_DIR", str(reef / "cache"))
    copy = yolo_folder.CachedYolo(open_dataset(str(reef))).data_yaml.parent
    new_run(open_dataset(str(reef)), reef / "run")
    shutil.copytree(copy, reef / "run/files/000000")
    assert summary(reef) == before
    assert summary(copy)[0] == summary(reef / "run/files/000000")[0] == 5


def test_outputs_of_an_earlier_version_are_known(reef):
    before = summary(reef)
    predict(reef, reef / "out")
    invoke("enhance", reef, "--out", reef / "enhanced")
    invoke("data", "inspect", reef, "--plots", reef / "plots")
    (reef / "plots/.aro-plots").unlink()
    write_files(reef, {"out/.aro-predict": "", "enhanced/.aro-enhance": ""})
    assert summary(reef) == before
    assert invoke("data", "inspect", reef, "--plots", reef / "plots").exit_code == 0
    write_files(reef, {"enhanced/images/mine.jpg": (8, 8), "out/mine.jpg": (8, 8)})
    assert predict(reef, reef / "out") == 7


def test_outputs_that_the_user_names_are_read(reef, tmp_path):
    for name in "ab":
        invoke("data", "yolo", reef, tmp_path / "all" / name)
    assert summary(tmp_path / "all")[0] == 10
    write_files(tmp_path, {"all/data.yaml": "{train: a/images/train, val: b/images/val, names: [fish]}"})
    assert summary(tmp_path / "all")[0] == 5
    for source in ("all", "all/a"):
        assert "is an input" in invoke("data", "yolo", tmp_path / source, tmp_path / "all/a").stderr


def test_a_repeat_replaces_our_results_and_keeps_the_users(tmp_path):
    write_files(tmp_path, {"a/old/1.jpg": (8, 8), "b/2.jpg": (8, 8)})
    predict(tmp_path / "a", out := tmp_path / "out")
    write_files(out, {"drawn/2.jpg": "mine"})
    predict(tmp_path / "b", out)
    assert files(out) == {"predictions.json", "drawn/2.jpg", "drawn/2_.jpg"}
    assert (out / "drawn/2.jpg").read_text() == "mine"
    write_files(out, {"predictions.json": "corrected"})
    with pytest.raises(AroError, match="has changed"):
        predict(tmp_path / "b", out)


def test_plots_overwrite_nothing(reef, tmp_path):
    write_files(tmp_path, {"plots/samples.jpg": "mine"})
    assert invoke("data", "inspect", reef, "--plots", tmp_path / "plots").exit_code == 1
    assert (tmp_path / "plots/samples.jpg").read_text() == "mine"


def test_a_half_written_yolo_folder_is_finished(reef, tmp_path, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(OutputFolder, "__exit__", lambda *_: None)
        killed.setattr(yolo_folder.np, "savetxt", lambda *_: open(tmp_path))  # noqa: PTH123, SIM115
        assert invoke("data", "yolo", reef, tmp_path / "yolo").exit_code == 1
    assert len(files(tmp_path / "yolo")) == 1
    assert invoke("data", "yolo", reef, tmp_path / "yolo").exit_code == 0
    assert len(files(tmp_path / "yolo")) == 11


def test_a_report_goes_through_links_and_pipes_and_spares_other_pages(dataset, tmp_path):
    play(new_run(dataset, run := tmp_path / "run", budget=2), ToyTrainer(tmp_path / "log"))
    (tmp_path / "link").symlink_to(tmp_path / "page.html")
    assert invoke("report", run, "-o", tmp_path / "link").exit_code == 0
    assert "</html>" in (tmp_path / "page.html").read_text()
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        read = pool.submit(pipe.read_text)
        assert invoke("report", run, "-o", pipe).exit_code == 0
        assert pipe.is_fifo()
        assert "</html>" in read.result()
    assert [invoke("report", run).exit_code for _ in range(2)] == [0, 0]
    (run / "report.html").write_text("mine")
    assert (invoke("report", run).exit_code, (run / "report.html").read_text()) == (1, "mine")
