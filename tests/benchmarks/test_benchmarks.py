"""The benchmarks run from end to end, and their figures are right. Times are checked only against each other."""

import importlib
import json
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from click.testing import CliRunner

from aro_datasets.imaging.videos import VideoWriter
from aro_datasets.text import to_yaml
from support import invoke, read_table

pytestmark = pytest.mark.usefixtures("quick_imports")
FOLDER = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)


def tables_in(printed):
    assert "Not run" not in printed
    tables = []
    for paragraph in printed.split("\n\n"):
        if lines := [line[2:-2].split(" | ") for line in paragraph.splitlines() if line.startswith("|")]:
            tables.append([dict(zip(lines[0], row, strict=True)) for row in lines[2:]])
    return tables


def tables_of(benchmark, *arguments):
    """Runs it in this process, which saves importing torch again."""
    main = importlib.import_module(benchmark).main
    done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return tables_in(done.stdout)


def table_of(script, *arguments):
    """Runs it as a program, and returns its last table."""
    done = subprocess.run([sys.executable, FOLDER / script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return tables_in(done.stdout)[-1]


def number(cell):
    return float(cell.split()[0].removesuffix("%"))


def test_the_training_benchmark(scenes):
    ((row,),) = tables_of("training", "--data", scenes, "--imgsz", 64, "--epochs", 2, "--row", "aro yolov5-n")
    assert row.pop("Row") == "aro yolov5-n"
    row = {name: number(cell) for name, cell in row.items() if name != "Mode"}
    warm = 3600 / row["Trials/h"]
    assert row["Warm s"] == pytest.approx(warm, abs=0.06)
    assert row["Images/s"] == pytest.approx(2 * 16 / warm, abs=0.6)
    assert row["Floor s"] == pytest.approx(warm / row["Over floor"], abs=0.06, rel=0.05)
    assert 0 < row["s/epoch"] < warm
    assert 0 <= row["mAP50-95"] <= row["mAP50"] <= 1


def test_the_starts_benchmark_scores_like_aro_train_and_resumes(scenes, tmp_path):
    results, row = tmp_path / "starts.jsonl", "scratch={hyperparameters: {batch: 4}}"
    options = "--data", scenes, "--imgsz", 64, "--epochs", 3, "--threads", 1, "--results", results, "--row", row
    assert tables_of("starts", "train", *options) == tables_of("starts", "train", *options)
    (line,) = map(json.loads, results.read_text().splitlines())
    assert (line["details"]["backbone"], line["details"]["hyperparameters"]["batch"]) == ("none", 4)
    assert line["scores"]["val"]["map50"] == pytest.approx(line["curve"][-1]["map50"], rel=0.02, abs=1e-5)
    assert 0 < line["curve"][0]["cpu_seconds"] < line["curve"][-1]["cpu_seconds"] <= line["cpu_seconds"]

    # The second epoch has only one of the peer's two scores.
    points = [(10, 5, 0.1, 0.1), (20, 10, 0.9, 0.2), (30, 15, 0.5, 0.3), (40, 20, 0.9, 0.9)]
    ours = line | {"curve": [dict(zip(line["curve"][0], point, strict=True)) for point in points]}
    goal = {"val": {"map50": 0.5, "map50_95": 0.3}}
    peer = line | {"row": "peer", "scores": goal, "seconds": 100, "cpu_seconds": 30}
    results.write_text("".join(json.dumps(each) + "\n" for each in (line, ours, peer)))
    ((ours, _),) = tables_of("starts", "table", "--results", results)
    assert (ours["s to the peer's score"], ours["CPU s to it"]) == ("30 (0.30x)", "15 (0.50x)")


def test_the_pretrained_peer_refuses_a_body_that_does_not_load_whole(scenes, tmp_path):
    from safetensors.torch import save_file

    body = {"model.0.conv.weight": torch.ones(16, 3, 6, 6).half(), "model.99.conv.weight": torch.ones(1)}
    save_file(body, tmp_path / "body")
    options = "--data", scenes, "--imgsz", 64, "--peer-body", tmp_path / "body", "--results", tmp_path / "lines"
    main = importlib.import_module("starts").main
    done = CliRunner().invoke(main, ["train", "--row", "peer", *map(str, options)])
    assert (done.exit_code, (tmp_path / "lines").exists()) == (1, False)
    assert "Only 1 of the 2 tensors" in done.output


def test_latency_counts_work_and_not_waiting():
    from latency import milliseconds

    def work():
        began = time.thread_time()
        while time.thread_time() - began < 0.01:
            pass

    times = milliseconds({"work": work, "waiting": lambda: time.sleep(0.02)}, 3)
    assert times["waiting"] < 5 < 10 <= times["work"] < 15


def test_the_latency_benchmark(tmp_path):
    options = "--imgsz", 64, "--classes", 3, "--row", "scratch", "--results", tmp_path / "lines"
    ((row,),) = tables_of("latency", *options)
    assert row["Parameters"] == "1,763,224"  # As YOLOv5n is published.
    assert 0 < json.loads((tmp_path / "lines").read_text())["ms"] == pytest.approx(number(row["ms"]), abs=0.006)


def test_the_shared_evaluator_scores_true_and_widened_boxes(dataset):
    from harness import coco_map

    def boxes(widening):
        return [
            [image, left, top, (right - left) * widening, bottom - top, 1, label]
            for image, truth in enumerate(sample.annotation for sample in dataset.samples("val"))
            for (left, top, right, bottom), label in zip(truth.boxes.tolist(), truth.labels.tolist(), strict=True)
        ]

    assert coco_map(dataset, boxes(1)) == pytest.approx((1, 1))
    assert coco_map(dataset, boxes(1 / 0.72)) == pytest.approx((1, 0.5))  # 5 of the 10 thresholds are below 0.72.


@pytest.mark.parametrize(
    "chosen",
    [
        pytest.param(["yolov5", "yolov5-siou-varifocal", "wbi+enhance+paste", "lite+gfpn"], id="sample"),
        pytest.param(None, id="all", marks=pytest.mark.slow),
    ],
)
def test_ablation_rows_train_and_differ(scenes, tmp_path, chosen):
    rows, losses = importlib.import_module("ablation").rows("n", "s"), []
    assert len(set(map(to_yaml, rows.values()))) == len(rows)
    for name in chosen or rows:
        (tmp_path / "row.yaml").write_text(to_yaml(rows[name] | {"imgsz": 64, "epochs": 1}))
        done = invoke(
            "train", "--data", scenes, "--hyp", tmp_path / "row.yaml", "--out", tmp_path / name, "--json"
        )
        losses.append(json.loads(done.stdout)["last"]["loss"])
    assert len(set(losses)) == len(losses)


def test_the_ablation_benchmark(scenes, tmp_path):
    options = "--imgsz", 64, "--epochs", 1, "--row", "yolov5"
    ((row,),) = tables_of("ablation", "--data", scenes, "--out", tmp_path, *options)
    # YOLOv5n is published with these parameters for three classes, and 4.1 GFLOPs at 640 px.
    assert (row["Row"], row["parameters"], row["gflops"]) == ("yolov5", "1,763,224", "0.04")
    (epoch,) = read_table(tmp_path / "yolov5", "epochs.parquet")
    assert number(row["map50"]) == pytest.approx(epoch["map50"], abs=0.001)


def test_the_search_benchmark(tmp_path):
    options = (
        "--suite",
        "mixed",
        "--peer",
        "random+asha",
        "--first",
        1,
        "--seeds",
        1,
        "--cache",
        tmp_path / "peers",
    )
    *cells, overall = table_of("search.py", *options, "--tasks", "design", "--jobs", 1)
    assert [cell["Budget x workers"] for cell in cells] == ["25 x 4", "50 x 4", "100 x 4", "50 x 16"]
    assert float(overall["To reach the best peer"].split()[0]) < 0.5
    assert (tmp_path / "peers").read_text().count("\n") == 2


@pytest.mark.parametrize(("speed", "share"), [(4, 0.25), (1, 1), (0.5, 2)])
def test_the_training_needed_by_a_tuner_that_is_simply_faster(speed, share):
    from tuners.comparison import LADDER, training_needed

    assert training_needed(-np.log(speed * LADDER), -np.log(LADDER), 50) == pytest.approx(share)


def test_a_peer_that_stalls_is_charged_only_until_then():
    from tuners.comparison import LADDER, training_needed

    assert training_needed(-np.log(LADDER), -np.log(LADDER.clip(max=4)), 50) == pytest.approx(1)


def test_the_proof_benchmark():
    rows = table_of("proof.py", "--budget", 20, "--runs", 10, "--shape", "any")
    noise, gain = (float(row["20"].split("%")[0]) for row in rows)
    assert noise <= 10 < 70 <= gain


def test_the_long_run_benchmark():
    (rows,) = tables_of("long_run", "--trials", 12)
    figures = {row["At 12 trials"]: number(row["Result"]) for row in rows}
    _, slowest, over_50_ms, *commands = figures.values()
    assert (slowest > 50) <= over_50_ms <= 12
    assert list(figures)[3:] == ["aro status", "aro report", "aro resume, to the next trial's start"]
    assert min(commands) > 0


def test_the_slots_benchmark():
    """One worker stands for 60, so a trial sleeps for 0.4 to 0.6 s."""
    (row,) = table_of("slots.py", "--slots", 60, "--most-workers", 1, "--seconds", 3, "--no-early-stop")
    busy = number(row["Workers busy"]) / 100
    assert (row["Slots"], row["Workers"]) == ("60", "1")
    assert 0 < number(row["Trials a second"]) <= busy / 0.4 + 0.4  # One more may start as the 3 s end.
    assert number(row["Busy at 30 s"]) == pytest.approx(100 * 60 * busy / (60 * busy + 1 - busy), abs=0.5)


def test_the_sharding_benchmark(scenes):
    (row,) = table_of("sharding.py", "--data", scenes, "--images", 50)
    assert (row["Images"], row["Shards"]) == ("58", "2")  # With the 8 for validation, and a shard for each split.
    assert int(row["Kept from the interruption"]) <= 2


def test_the_curves_benchmark_records_curves_and_ranks_those_it_finds(scenes, tmp_path):
    options = "--data", scenes, "--out", tmp_path, "--settings", 4, "--imgsz", 64, "--model", "yolov5-n"
    tables_of("curves", *options, "--epochs", 1)
    recorded = [json.loads(file.read_text()) for file in sorted(tmp_path.iterdir())]
    assert len({json.dumps(each["hyperparameters"]) for each in recorded}) == 4
    assert len(recorded[0]["fitness"]) == 1

    def tables_for(fitness):
        for place, each in enumerate(recorded):
            curve = [fitness(place, epoch) for epoch in range(1, 11)]
            (tmp_path / f"yolov5-n-64-10-{place}of4.json").write_text(json.dumps(each | {"fitness": curve}))
        return tables_of("curves", *options, "--epochs", 10)

    # The order is reversed from the sixth epoch on.
    ranks, _ = tables_for(lambda place, epoch: 0.5 + 0.1 * place * (1 if epoch > 5 else -1))
    assert {row["Epoch"]: (row["Spearman, all"], row["Rank of the winner"]) for row in ranks} == {
        f"{epoch} ({epoch}0%)": ("1.00", "1") if epoch > 5 else ("-1.00", "4")
        for epoch in (1, 2, 3, 4, 5, 6, 8, 9)
    }


def test_the_curves_benchmark_counts_the_epochs_that_stopping_saves(monkeypatch):
    import curves

    monkeypatch.setattr(curves, "_ORDERS", 2)
    monkeypatch.setattr(curves.Search, "goes_on", lambda search, trial, epoch: trial == 0)
    spec = curves.RunSpec(epochs=20)
    rows = curves.savings(spec, curves.settings_to_record(spec, 4), np.outer([4, 3, 2, 1], range(1, 21)) / 100)
    # Three of the four end at the first checkpoint.
    assert [row["Epochs saved"] for row in rows] == [f"{3 * (20 - first) / 80:.0%}" for first in (3, 5, 6, 8, 10)]
    assert {(row["Winner kept"], row["Best three kept"]) for row in rows} == {("100%", "33%")}


def test_the_splits_benchmark_finds_no_leak_between_videos(tmp_path):
    videos = [tmp_path / f"{seed}.avi" for seed in range(5)]
    for seed, video in enumerate(videos):
        scene = cv2.resize(np.random.default_rng(seed).integers(0, 255, (6, 12, 3), np.uint8), (240, 48))
        writer = VideoWriter(video, 12)
        for left in range(76 if seed else 126):
            writer.write(scene[:, left : left + 96].copy())
        writer.close()
    (rows,) = tables_of("splits", "leaks", *videos)
    assert [row["Frames"] for row in rows] == ["430", "90", "22", "126", "26", "6"]
    assert {row["by video and frame"].split()[0] for row in rows[:3]} == {"0.0%"}


def test_the_splits_benchmark_counts_neighbours_in_training(monkeypatch):
    import splits

    class Carved:
        """Holds out frames 2 to 5 of 10, of which the first and the last have a neighbour in training."""

        def __init__(self, folder):
            self.files = sorted(Path(folder).glob("*.jpg"))

        def samples(self, split):
            return self.files[2:6] if split == "val" else self.files[:2] + self.files[6:]

    monkeypatch.setattr(splits, "open_dataset", Carved)
    assert splits.leak([[b""] * 10], "one count") == "50.0% (40%)"


def test_the_splits_benchmark_times_the_carving_of_clips(scenes):
    ((row,),) = tables_of("splits", "time", "--data", scenes, "--images", 500, "--size", 64)
    assert row["Images"] == "500"
    assert 50 <= int(row["Held out"]) <= 150  # About a fifth.
