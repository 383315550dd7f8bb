"""The programs in examples/ run as they are."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("quick_imports")
FOLDER = Path(__file__).parents[1] / "examples"


def output_of(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_tuning_a_function(tmp_path):
    assert "beats the defaults" in output_of(tmp_path, FOLDER / "tune_a_function.py")


def test_search_and_export(tmp_path):
    assert "epoch: [[1,2,1,2]]" in output_of(tmp_path, FOLDER / "search_and_export.py")
    assert "model: yolov5-n" in (tmp_path / "best.yaml").read_text()
    assert "<td>jellyfish" in (tmp_path / "report.html").read_text()


def test_the_plain_tuner(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    program = "import runpy, sys; from aro_cluster.tune.cluster.startup import ray_started\n"
    program += "with ray_started(None): runpy.run_path(sys.argv[1], run_name='__main__')"  # On loopback.
    assert "'depth': " in output_of(tmp_path, "-c", program, FOLDER / "plain_tuner.py").splitlines()[-1]
