"""The main job through the real command line, Ray and detector."""

import json
import shutil
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from aro_cluster.run.checkpoints import load_checkpoint
from aro_cluster.run.replay import Run
from aro_datasets.storage.store import open_store
from support import ARO, SMALL_MODEL, aro, invoke, read_table, wait_for

pytestmark = pytest.mark.usefixtures("quick_imports")
SMALL = [*SMALL_MODEL, "--imgsz", "64", "--batch", "4"]
SEARCH = [*SMALL, "--epochs", "5", "--budget", "4", "--population", "2", "--slots", "1"]


def printed(*arguments, succeeds=True):
    """What a command prints when it runs in this process. For those that start no Ray."""
    done = invoke(*arguments)
    assert (done.exit_code == 0) == succeeds, done.stderr
    return done


def results(location, table="trials.parquet"):
    return [
        {name: value for name, value in row.items() if name != "seconds"} for row in read_table(location, table)
    ]


def is_agent(process):
    with suppress(psutil.NoSuchProcess):
        return "agent" in " ".join(process.cmdline()[:3]).lower()


def interrupt(arguments, when, how=signal.SIGKILL):
    """Signals the command alone, and checks that nothing it started outlives it. Returns its stderr."""
    process = psutil.Popen([*ARO, *map(str, arguments)], stderr=subprocess.PIPE, text=True)
    try:
        wait_for(lambda: process.poll() is not None or when())
        assert process.poll() is None, process.stderr.read()
        children = process.children(recursive=True)
        if how == signal.SIGKILL:  # Ray's two agents then idle for a minute, trying to report the death.
            children = [child for child in children if not is_agent(child)]
    finally:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(how)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == (-how if how == signal.SIGKILL else 130)

    def gone(child):
        with suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    wait_for(lambda: all(map(gone, children)), 20)
    return errors


@pytest.fixture(scope="module")
def finished(scenes, tmp_path_factory):
    location = tmp_path_factory.mktemp("finished") / "run"
    done = aro("search", "--data", scenes, "--out", location, *SEARCH)
    assert "Trial 0 (defaults): fitness" in done.stderr
    assert "left" in done.stderr
    return location


def test_a_search_killed_again_and_again_equals_an_uninterrupted_one(finished, scenes, s3_prefix, tmp_path):
    printed("data", "shard", scenes, f"{s3_prefix}/shards")
    location = f"{s3_prefix}/run"
    store = open_store(location)
    search = ["search", "--data", f"{s3_prefix}/shards", "--out", location, *SEARCH]

    interrupt(search, lambda: len(store.names("journal")) >= 2)  # While Ray starts.
    errors = interrupt(["resume", location], lambda: "000000.bin" in store.names("checkpoints"), signal.SIGTERM)
    assert f"aro resume {location}" in errors
    interrupt(search, lambda: "000001.bin" in store.names("checkpoints"))
    assert json.loads(printed("status", location, "--json").stdout)["state"] == "interrupted"
    before, checkpoint = Run.open(location).ended, load_checkpoint(store, 1)
    aro("resume", location, cwd=tmp_path)

    after = Run.open(location).ended
    # The curves hold timings, which a second training would not repeat.
    assert after[0] == before[0]
    assert after[1].curve[: len(checkpoint.curve)] == checkpoint.curve
    assert results(location) == results(finished)
    assert results(location, "epochs.parquet") == results(finished, "epochs.parquet")


@pytest.mark.parametrize("form", ["aro", "json"])
def test_the_export_repeats_its_trial(finished, scenes, tmp_path, form):
    complete = [row for row in results(finished) if row["status"] == "complete"]
    best = max(complete, key=lambda row: row["fitness"])
    trial = best if form == "aro" else complete[-1]
    choice = [] if form == "aro" else ["--trial", trial["trial"]]
    printed("export", finished, "--format", form, "-o", tmp_path / "hyp", *choice)
    printed("train", "--data", scenes, "--hyp", tmp_path / "hyp", "--out", tmp_path / "final")
    curve = [row for row in results(finished, "epochs.parquet") if row.pop("trial") == trial["trial"]]
    assert read_table(tmp_path / "final", "epochs.parquet") == curve
    assert curve[-1]["fitness"] == trial["fitness"]
    assert best["fitness"] > 0
    scored = json.loads(printed("eval", tmp_path / "final/best.pt", "--data", scenes, "--json").stdout)
    assert scored["map50_95"] == max(curve, key=lambda row: row["fitness"])["map50_95"]


def test_a_moved_run_goes_on_with_a_larger_budget(finished, scenes, tmp_path):
    moved = shutil.copytree(finished, tmp_path / "moved")
    assert "already 4" in printed("resume", moved, "--budget", 3, succeeds=False).stderr
    aro("resume", "moved", "--budget", 5, cwd=tmp_path)
    before, after = read_table(finished), read_table(moved)
    assert (after[: len(before)], len(after) > len(before)) == (before, True)
    assert "of 5 trainings" in printed("search", "--data", scenes, "--out", moved, *SEARCH).stdout
    refusal = printed("search", "--data", scenes, "--out", moved, *SEARCH, "--epochs", 6, succeeds=False)
    assert "epochs: was 5, is now 6" in refusal.stderr


def test_a_diverged_trial_is_recorded_in_a_search_from_weights(scenes, tmp_path):
    printed("train", "--data", scenes, "--out", tmp_path / "start", *SMALL, "--epochs", 1)
    space = "{lr: {choices: [0.004, 1e12]}, weight_decay: 0.5}"
    (tmp_path / "spec.yaml").write_text(f"weights: start/best.pt\nseed: 2\nspace: {space}")
    aro("search", tmp_path / "spec.yaml", "--data", scenes, "--out", tmp_path / "run", *SEARCH, "--epochs", 2)
    trials = results(tmp_path / "run")
    assert {(row["hp.lr"], row["status"]) for row in trials} == {(0.004, "complete"), (1e12, "diverged")}
    assert all("diverged in epoch 1" in row["cause"] for row in trials if row["status"] == "diverged")
    shutil.rmtree(tmp_path / "start")
    printed("export", tmp_path / "run", "--trial", 0, "-o", tmp_path / "hyp")
    again = printed("train", "--data", scenes, "--hyp", tmp_path / "hyp", "--out", tmp_path / "final", "--json")
    assert json.loads(again.stdout)["last"]["loss"] == results(tmp_path / "run", "epochs.parquet")[1]["loss"]


def test_a_killed_training_goes_on_and_is_never_overwritten(scenes, tmp_path):
    train = ["train", "--data", scenes, *SMALL, "--epochs", 8, "--out"]
    printed(*train, tmp_path / "whole")
    interrupt([*train, tmp_path / "cut"], (tmp_path / "cut/checkpoint.pt").exists)
    assert "after epoch" in printed(*train, tmp_path / "cut").stderr
    assert "seed: was 0, is now 1" in printed(*train, tmp_path / "cut", "--seed", 1, succeeds=False).stderr
    assert read_table(tmp_path / "cut", "epochs.parquet") == read_table(tmp_path / "whole", "epochs.parquet")


def test_our_settings_are_not_exported_for_ultralytics(finished):
    assert "mean something else" in printed("export", finished, "--format", "ultralytics", succeeds=False).stderr
