"""The built package: what it requires, and the demo run from it."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from aro_cluster import versions
from support import ARO, read_table

# The demo as it is, but with a search of one trial, and trainings of one epoch.
SHORT_DEMO = """
from aro_cluster.cli import main

def add_flags(command, *flags):
    parse = command.parse_args
    command.parse_args = lambda context, given: parse(context, [*given, *flags])

add_flags(main.commands["search"], "--budget=1", "--epochs=1", "--slots=1")
add_flags(main.commands["train"], "--epochs=1")
main(["demo"])
"""


def requirements(folder, *installed):
    """Ours by name, as the build gives them in an environment that has those distributions."""
    venv.create(folder, symlinks=True)
    for name in installed:
        (record := next(folder.glob("lib/*/site-packages")) / f"{name.replace('-', '_')}-1.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    command = [folder / "bin/python", "-m", "hatchling", "metadata"]
    environment = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    found = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment))
    declared = map(Requirement, found["dependencies"] + found["optional-dependencies"]["ultralytics"])
    return {each.name: each.specifier for each in declared}


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        ([], ["opencv-python-headless", "ultralytics-opencv-headless"]),
        (["opencv-python", "ultralytics"], ["opencv-python", "ultralytics"]),
        (["opencv-python"], ["opencv-python", "ultralytics"]),
        (["opencv-contrib-python"], ["opencv-contrib-python", "ultralytics-opencv-headless"]),
    ],
)
def test_it_requires_the_users_own_builds_in_the_tested_versions(tmp_path, installed, expected):
    required = requirements(tmp_path, *installed)
    assert [name for name in required if name.startswith(("opencv", "ultralytics"))] == expected
    assert (required["ray"], required[expected[1]]) == (versions.RAY, versions.ULTRALYTICS)


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["short", "whole"])
def test_the_demo_runs_from_the_wheel_beside_other_top_level_names(tmp_path, whole):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[2], check=True)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert {path.name for path in site.iterdir() if not path.suffix} == {
        "aro_cluster",
        "aro_datasets",
        "aro_detector",
    }
    for name in ("datasets", "detector"):
        (site / f"{name}.py").write_text("raise SystemExit('the wrong module')")

    command = [*ARO, "demo"] if whole else [sys.executable, "-c", SHORT_DEMO]
    environment = os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert "synthetic" in done.stdout
    assert {row["status"] for row in read_table(tmp_path / "aro-demo/run")} <= {"complete", "stopped", "diverged"}
    epochs = read_table(tmp_path / "aro-demo/final", "epochs.parquet")
    assert epochs[-1]["map50"] > 0.5 if whole else len(epochs) == 1
