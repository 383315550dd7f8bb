import os
import tempfile
from pathlib import Path

import pytest

from aro_cluster.trainers.workspace import workspace
from aro_datasets.host.local_paths import private_temporary_folder
from aro_datasets.storage.store import open_store
from support import aro, invoke, read_table, write_files

FUNCTION = """
import os, subprocess, sys

def train(values, trial):
    print("token", os.environ["github_token"])
    print("a warning", file=sys.stderr)
    subprocess.run("echo from a child", shell=True)
    try:
        for epoch in range(trial.epochs):
            yield values["x"] * (epoch + 1)
    finally:
        with open("where.txt", "w") as file:
            file.write(os.getcwd())
    print("the end", end="")
"""


@pytest.fixture
def run_store(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return open_store(str(tmp_path / "run"))


def test_a_functions_output_and_files_are_kept_with_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("github_token", "ghp_0123456789")
    write_files(tmp_path, {"talker.py": FUNCTION, "spec.yaml": "space: {x: {low: 0.0, high: 1.0}}"})
    flags = "--trainer talker:train --out run --epochs 12 --budget 18 --slots 1"
    aro("search", "spec.yaml", *flags.split())
    log = invoke("logs", "run").stdout
    assert "stopped: After epoch" in log
    assert "Trial 0 | the end\n" in log
    for trial in range(len(read_table(tmp_path / "run"))):
        for line in ("token ***", "a warning", "from a child"):
            assert f"Trial {trial} | {line}\n" in log
        assert not Path(Path(f"run/files/{trial:06d}/where.txt").read_text()).exists()


def test_long_output_keeps_its_start_and_its_end(run_store):
    with workspace(3, run_store) as space:
        os.write(1, b"10%\r50%\r100%\r\n" + b"".join(b"%d\n" % line for line in range(1000)) + b"x" * 9000)
        lines = [line.removeprefix("Trial 3 | ") for line in space.finish()]
    assert lines[:200] == ["100%", *map(str, range(199))]
    assert "751 more lines" in lines[200]
    assert lines[201:] == [*map(str, range(950, 1000)), "x" * 500 + "..."]


def test_a_secret_that_is_printed_in_two_parts_is_masked(run_store, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "correct-horse")
    with workspace(3, run_store) as space:
        os.write(2, b"correct")
        assert space.printed() == []
        os.write(2, b"-horse\n")
        assert space.printed() == ["Trial 3 | ***"]


def test_a_file_that_is_too_large_is_named(run_store):
    with workspace(3, run_store) as space:
        write_files(Path.cwd(), {"plots/loss.txt": "0.5", "huge.bin": ""})
        os.truncate("huge.bin", 10**9)
        assert "Not kept from trial 3: huge.bin." in space.finish()[-1]
    assert run_store.read("files/000003/plots/loss.txt") == b"0.5"


def test_a_killed_workers_folder_is_removed_and_a_live_ones_is_not(run_store):
    (left := private_temporary_folder() / "trials" / "killed.trial").mkdir(parents=True)
    with workspace(1, run_store):
        Path("mine.txt").write_text("kept")
        with workspace(2, run_store):
            pass
    assert run_store.read("files/000001/mine.txt") == b"kept"
    assert not list(left.parent.iterdir())
