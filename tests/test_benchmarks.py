"""The benchmarks run from end to end. Their times are not checked."""

import json
import subprocess
import sys
from pathlib import Path

from aro_datasets.text import to_yaml
from support import invoke

FOLDER = Path(__file__).parents[1] / "benchmarks"


def table_of(script, *arguments):
    done = subprocess.run([sys.executable, FOLDER / script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Not run" not in done.stdout
    header, _, *rows = (line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("|"))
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
