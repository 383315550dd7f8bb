"""The GPU check's runner, with parts that hang and crash, and its refusal to pass on a CPU."""

import os
import subprocess
import sys
from pathlib import Path

import msgspec
import psutil
import pytest

from support import wait_for

FOLDER = Path(__file__).parents[2] / "benchmarks"
WITHOUT_GPU = {"CUDA_VISIBLE_DEVICES": "", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

# One child leaves the session, and another outlives its parent at once.
WITH_CHILDREN = """
import os, subprocess, sys, time
from pathlib import Path
from gpu_check.results import record
apart = subprocess.Popen(["sleep", "300"], start_new_session=True).pid
orphan = int(subprocess.check_output("sleep 300 >/dev/null & echo $!", shell=True))
record(Path(sys.argv[1]), sys.argv[2], pids=[os.getpid(), apart, orphan])
def stuck():
    time.sleep(300)
"""


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setenv("PYTHONPATH", str(FOLDER), prepend=os.pathsep)


def alive(pids):
    return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


def test_a_hang_and_a_crash_are_ended_whole_and_cost_no_other_part(tmp_path):
    from gpu_check.results import recorded
    from gpu_check.runner import Part, Stage, run_stages

    def part(name, program, **more):
        return Part(name, [sys.executable, "-c", program, tmp_path, name], **more)

    (tmp_path / "worker.err").write_text("a worker's last words")
    hang = part("hang", WITH_CHILDREN + "stuck()")
    crash = part("crash", WITH_CHILDREN + "time.sleep(1); os.kill(os.getpid(), 9)", logs="*.err")
    reader = Part("reader", ["sh", "-c", 'sleep 1; cp "$0/summary.txt" "$0/seen"', tmp_path])
    stages = [Stage(3, [hang, Part("neighbour", ["true"])]), Stage(60, [crash]), Stage(60, [reader])]
    assert not run_stages(stages, tmp_path, tmp_path)

    parts = recorded(tmp_path)
    assert {name: facts["status"] for name, facts in parts.items()} == {
        "crash": "failed with exit status -9",
        "hang": "out of time",
        "neighbour": "passed",
        "reader": "passed",
    }
    assert not alive(parts["hang"]["pids"] + parts["crash"]["pids"])
    seen, log = (tmp_path / "seen").read_text(), (tmp_path / "log.txt").read_text()
    assert "hang: out of time" in seen
    assert "reader: running" in seen
    assert "in stuck" in log
    assert "a worker's last words" in log


def test_a_stage_has_the_time_that_earlier_ones_left(tmp_path):
    from gpu_check.runner import Part, Stage, run_stages

    stages = [Stage(60, [Part("quick", ["true"])]), Stage(0.1, [Part("slow", ["sleep", "1"])])]
    assert run_stages(stages, tmp_path, tmp_path)


def test_a_part_that_two_stages_list_runs_once_and_beside_both(tmp_path):
    from gpu_check.runner import Part, Stage, run_stages

    long = Part("long", ["sh", "-c", 'echo begun; until [ -e "$0/go" ]; do sleep 0.1; done', tmp_path])
    stages = [Stage(0.1, [long]), Stage(20, [Part("go", ["touch", tmp_path / "go"]), long])]
    assert run_stages(stages, tmp_path, tmp_path)
    assert (tmp_path / "log.txt").read_text().count("begun") == 1


def test_stopping_the_check_ends_its_part_and_keeps_the_results(scenes, tmp_path):
    command = [FOLDER / "gpu-check", scenes, "--cpu", "--out", tmp_path]
    check = psutil.Popen(command, env=os.environ | WITHOUT_GPU)
    wait_for(lambda: (tmp_path / "summary.txt").exists() and (tmp_path / "log.txt").read_text())
    children = [child.pid for child in check.children(recursive=True)]
    check.terminate()
    assert check.wait(30) == 1
    assert children
    assert not alive(children)
    assert "interrupted" in (summary := (tmp_path / "summary.txt").read_text())
    assert "search: not run" in summary


@pytest.mark.parametrize(
    ("function", "problem"),
    [(["commands:predict"], "It ran on the CPU."), (["cuda_tests:run", "fp16"], "Every test was skipped.")],
)
def test_a_part_that_wanted_a_gpu_fails_on_the_cpu(scenes, tmp_path, function, problem):
    from gpu_check.results import recorded
    from gpu_check.task import Sizes, Task

    task = Task("part", str(scenes), True, Sizes(4, 64, 1, 64, 1, 1, 1), str(tmp_path), str(tmp_path))
    task.record(status="running")
    command = [sys.executable, "-m", "gpu_check.part", function[0], msgspec.json.encode(task), *function[1:]]
    assert subprocess.run(command, env=os.environ | WITHOUT_GPU).returncode == 1
    assert recorded(tmp_path)["part"]["problem"] == problem


def test_after_a_hung_self_check_trainings_go_without_one(tmp_path, monkeypatch):
    from gpu_check.commands import _OPTIONS, skip_a_hung_self_check
    from gpu_check.results import record
    from gpu_check.task import Task

    from aro_detector.training.startup import start_runtime

    monkeypatch.setenv("ARO_CACHE_DIR", str(tmp_path))
    for status in ("passed", "out of time"):
        record(tmp_path, "doctor", status=status)
        skip_a_hung_self_check(Task("train", "", False, None, str(tmp_path), str(tmp_path)))
        assert any(tmp_path.glob("checks/*.json")) == (status != "passed")
    assert start_runtime(options=_OPTIONS).reasons == ("It was not checked.",)


def test_the_pretrained_parts_are_left_out_only_where_there_is_no_start(tmp_path, monkeypatch, capsys):
    from gpu_check.__main__ import _chosen, _stages
    from gpu_check.runner import Part

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    stages = _stages(lambda name, *_: Part(name, []))
    given, without = (
        {part.name for stage in _chosen(stages, (), 100, start) for part in stage.parts} for start in ("own", None)
    )
    assert given - without == {"train-pretrained", "accuracy"}
    assert "facebook/dinov2-small" in capsys.readouterr().out


def test_a_target_needs_both_the_trials_and_the_epochs():
    from gpu_check.speed import verdict

    assert [verdict(*gains, 3).split()[-1] for gains in [(3, 4), (9, 2.9), (2.9, 9)]] == [
        "met",
        "missed",
        "missed",
    ]
