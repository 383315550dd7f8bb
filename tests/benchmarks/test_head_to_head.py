"""The comparison's rules and records, with arms that train nothing."""

import importlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")


def test_a_training_is_sized_to_fill_its_time():
    sizing = importlib.import_module("arms.sizing")
    for seconds, start, fixed, growing in np.random.default_rng(0).uniform(
        [200, 0, 0, 0.1], [2000, 20, 1, 9], (200, 4)
    ):

        def timed(imgsz, start=start, fixed=fixed, growing=growing):
            return sizing.Pace(imgsz, fixed + growing * (imgsz / 128) ** 2, start)

        imgsz, epochs = sizing.filling(seconds, timed)
        assert epochs >= sizing.LEAST_EPOCHS
        assert 0.85 * seconds < start + epochs * timed(imgsz).epoch <= seconds or epochs == sizing.MOST_EPOCHS


def test_an_arm_runs_once_on_its_own_cores_and_a_failed_one_again(scenes, tmp_path, monkeypatch):
    benchmark, calls = importlib.import_module("head_to_head"), []

    def arm(score):
        def spend(task):
            calls.append((score, task.seconds, len(os.sched_getaffinity(0))))
            if not score:
                raise TimeoutError("No trial completed in the time.")
            return {"test": benchmark.Scores(1, score)}, 90, {}

        return spend

    for name, score in {"aro": 0.6, "optuna": 0, "ultralytics": 0.4, "none": 0.3}.items():
        monkeypatch.setitem(benchmark.ARMS, name, arm(score))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # A real comparison may hold the cores' locks.
    data = shutil.copytree(scenes, tmp_path / "data")
    shutil.copytree(data / "val", data / "test")
    results, before = ["--results", str(tmp_path / "lines.jsonl")], os.sched_getaffinity(0)
    command = ["run", "--data", str(data), "--minutes", "2", "--threads", "1", "--peer-body", __file__]
    for _ in range(2):
        assert "These arms failed: optuna" in CliRunner().invoke(benchmark.main, command + results).output
    assert calls == [(score, 120, 1) for score in (0.6, 0, 0.4, 0.3, 0)]
    assert os.sched_getaffinity(0) == before
    table = CliRunner().invoke(benchmark.main, ["table", *results]).output
    assert "| 0.600 in 1.5 min | 0.400 in 1.5 min | 0.300 in 1.5 min |" in table
    assert "| 1.50 over 1 | 1.00 over 1 | 0.75 over 1 |" in table


def test_a_dataset_on_which_the_peer_scores_nothing_does_not_swamp_the_mean(capsys):
    from head_to_head import Line, Scores, print_lines

    scores = {("a", "aro"): 0.2, ("a", "ultralytics"): 0.001, ("b", "aro"): 0.6, ("b", "ultralytics"): 0.399}
    print_lines([Line(*key, 20, 1, {"test": Scores(0, score)}, 1200) for key, score in scores.items()])
    assert "| 2.00 over 2 | 1.00 over 2 |" in capsys.readouterr().out
