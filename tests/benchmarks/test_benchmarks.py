"""The benchmarks run from end to end. Their times are not checked."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from aro_datasets.text import to_yaml
from support import invoke

FOLDER = Path(__file__).parents[2] / "benchmarks"


def table_of(script, *arguments):
    done = subprocess.run([sys.executable, FOLDER / script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Not run" not in done.stdout
    last = done.stdout.strip().split("\n\n")[-1]
    header, _, *rows = (line.strip("| ").split(" | ") for line in last.splitlines() if line.startswith("|"))
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_the_training_benchmark(scenes):
    (row,) = table_of("training.py", "--data", scenes, "--imgsz", 64, "--epochs", 2, "--row", "aro yolov5-n")
    assert {"Cold s", "Warm s", "Floor s", "mAP50-95"} <= set(row)


def test_every_ablation_row_trains(scenes, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import ablation

    losses = set()
    for name, settings in (rows := ablation.rows("n", "s")).items():
        (tmp_path / "row.yaml").write_text(to_yaml(settings | {"imgsz": 64, "epochs": 1}))
        done = invoke(
            "train", "--data", scenes, "--hyp", tmp_path / "row.yaml", "--out", tmp_path / name, "--json"
        )
        losses.add(json.loads(done.stdout)["last"]["loss"])
    assert len(losses) == len(rows)
    (row,) = table_of(
        "ablation.py", "--data", scenes, "--out", tmp_path / "t", "--imgsz", 64, "--epochs", 1, "--row", "yolov5"
    )
    assert row["parameters"] == "1,763,224"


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
def test_the_training_needed_by_a_tuner_that_is_simply_faster(monkeypatch, speed, share):
    monkeypatch.syspath_prepend(FOLDER)
    from tuners.comparison import LADDER, training_needed

    assert training_needed(-np.log(speed * LADDER), -np.log(LADDER), 50) == pytest.approx(share)


def test_the_proof_benchmark():
    (row,) = table_of("proof.py", "--budget", 20, "--runs", 10)
    assert float(row["Pure noise"][:-1]) <= 10 < 70 <= float(row["3 sd for any change"][:-1])


def test_the_long_run_benchmark():
    assert len(table_of("long_run.py", "--trials", 15)) == 6


def test_the_slots_benchmark():
    (row,) = table_of("slots.py", "--slots", 30, "--most-workers", 1, "--seconds", 2)
    assert float(row["Trials a second"]) > 0


def test_the_sharding_benchmark(scenes):
    (row,) = table_of("sharding.py", "--data", scenes, "--images", 50)
    assert row["Images"] == "58"


def test_the_curves_benchmark(scenes, tmp_path):
    rows = table_of(
        "curves.py",
        "--data",
        scenes,
        "--out",
        tmp_path,
        "--settings",
        4,
        "--imgsz",
        64,
        "--epochs",
        6,
        "--model",
        "yolov5-n",
    )
    assert len(list(tmp_path.iterdir())) == 4
    assert {"Epochs saved", "Winner kept"} <= set(rows[0])
