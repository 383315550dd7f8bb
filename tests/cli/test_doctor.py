import json

import pytest
import torch

from aro_datasets.errors import UnusableGpuError
from aro_datasets.host.machine import cores
from aro_datasets.text import read_yaml
from aro_detector.training import doctor
from support import SMALL_MODEL, invoke

MODEL = *SMALL_MODEL, "--imgsz", 64, "--batch", 4


def test_doctor_checks_in_a_real_process_and_training_takes_its_verdict(scenes, tmp_path, monkeypatch):
    monkeypatch.setenv("ARO_CACHE_DIR", str(tmp_path / "cache"))
    report = json.loads(invoke("doctor", *MODEL, "--json").stdout)
    check = report["check"]
    assert (report["versions"]["torch"], report["cores"]) == (torch.__version__, cores())
    assert report["cache"]["folder"] == str(tmp_path / "cache")
    assert check["mode"].startswith("graphs" if torch.cuda.is_available() else "eager")
    assert check["images_per_second"] > 0
    assert not list((tmp_path / "cache").rglob("*.decoded*"))
    trained = invoke("train", "--data", scenes, "--out", tmp_path / "out", *MODEL, "--epochs", 1, "--json")
    assert f"Mode: {check['mode']}. {check['reasons'][0]}" in trained.stderr
    assert json.loads(trained.stdout)["mode"] == check["mode"]


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_failed_check_still_leaves_what_a_bug_report_needs(form, monkeypatch):
    def check(settings):
        raise UnusableGpuError("The driver is too old.")

    monkeypatch.setattr(doctor, "check", check)
    done = invoke("doctor", *form)
    assert (done.exit_code, done.stderr) == (1, "Error: The driver is too old.\n")
    assert str(torch.__version__) in done.stdout


def test_a_training_goes_on_without_graphs(scenes, tmp_path):
    command = "train", "--data", scenes, "--out", tmp_path, *MODEL, "--epochs", 1
    invoke(*command)
    assert "after epoch 1" in invoke(*command, "--no-graphs").stderr
    assert read_yaml(tmp_path / "settings.yaml")["graphs"] is False
