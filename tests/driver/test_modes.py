"""What a run records of how its trials were trained, and of why they could not be."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from aro_cluster.driver.trial import Notice, run_trial
from aro_cluster.results.export import export
from aro_cluster.run.replay import Run
from aro_cluster.trainers import Assignment
from aro_cluster.trainers.kinds import trainer_of
from aro_datasets.errors import UnusableGpuError
from aro_datasets.storage.store import open_store
from aro_datasets.text import read_yaml
from aro_detector.config.modes import Mode
from aro_detector.config.settings import Fitness
from aro_detector.training import startup
from aro_detector.training.hyp_file import load_train_settings
from aro_detector.training.self_check.checker import CheckResult
from support import SMALL_MODEL, ToyTrainer, invoke, new_run, play, read_table

SMALL = {"model": "yolov5-n", "imgsz": 64, "epochs": 1, "budget": 1}


def test_the_mode_is_told_once_and_recorded_with_the_trial_and_the_export(dataset, tmp_path, monkeypatch):
    reason = f"fp16 failed in {tmp_path.name}."
    monkeypatch.setattr(startup, "check_device", lambda *_: CheckResult(Mode("fp32"), True, (reason,)))
    run = new_run(dataset, tmp_path / "run", **SMALL, precision="fp16")
    trainer = trainer_of(run)
    first = Assignment(7, 0, run.defaults, 1, Fitness(), 1)
    events = [event for trial in (7, 8) for event in run_trial(trainer, replace(first, trial=trial), run.store)]
    (notice,) = (event.text for event in events if isinstance(event, Notice))
    assert notice.endswith(f": eager in fp32. {reason}")
    export(play(run, trainer), output=tmp_path / "best.yaml")
    exported = read_yaml(tmp_path / "best.yaml")
    assert (exported["mode"], exported["source"]["mode_reasons"]) == ("eager in fp32", [reason])
    assert [row["mode"] for row in read_table(tmp_path / "run")] == ["eager in fp32"]
    assert load_train_settings(tmp_path / "best.yaml", {}).precision == "fp32"


def test_no_graphs_holds_for_a_run_from_the_command_that_gives_it(dataset, scenes, tmp_path):
    play(new_run(dataset, tmp_path / "run", model="yolov5-n", budget=1), ToyTrainer(tmp_path / "log"))
    search = "search", "--data", scenes, "--out", tmp_path / "run", "--budget", 1, "--epochs", 3, *SMALL_MODEL
    resume, graphs = ("resume", tmp_path / "run"), []
    for command in ((*search, "--no-graphs"), search, resume, (*resume, "--graphs"), (*resume, "--no-graphs")):
        assert invoke(*command).exit_code == 0
        graphs.append(trainer_of(Run.open(str(tmp_path / "run"))).spec.options["graphs"])
    assert graphs == [False, False, False, True, False]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_a_trial_that_was_given_a_gpu_never_trains_on_the_cpu(dataset, tmp_path):
    run = new_run(dataset, tmp_path, **SMALL)
    with pytest.raises(UnusableGpuError, match="cannot use the GPU"):
        next(run_trial(trainer_of(run), Assignment(0, 0, run.defaults, 1, Fitness(), 1, gpu=True), run.store))


def fill_the_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory.")


def name_it_only():
    raise RuntimeError("MemoryError")


@pytest.mark.parametrize(
    ("work", "expected"), [(fill_the_gpu, True), (lambda: np.empty(1 << 58), True), (name_it_only, False)]
)
def test_a_lack_of_memory_is_known_by_its_type(tmp_path, work, expected):
    trainer = ToyTrainer(tmp_path / "log")
    trainer.start = lambda *_: work()
    (ended,) = run_trial(trainer, Assignment(0, 0, {}, 1, Fitness(), 1), open_store(str(tmp_path)))
    assert (ended.status, ended.out_of_memory) == ("failed", expected)
