import json
import subprocess
import sys

import pytest

from aro_cluster.cli import main
from aro_cluster.trainers.built_in import detector_space
from aro_cluster.trainers.specs import load_spec
from aro_datasets.host.machine import cores
from support import invoke, write_files


def test_help_imports_nothing_heavy():
    program = "import sys; from aro_cluster.cli import main; main(['-h'], standalone_mode=0); print(*sys.modules)"
    words = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "click" in words
    assert not {"torch", "ray", "numpy", "boto3", "pyarrow", "cv2"} & set(words)


def test_inspect_counts_a_dataset_and_its_shards_alike(scenes, tmp_path):
    assert invoke("data", "shard", scenes, tmp_path).exit_code == 0
    rows = sum(len(path.read_text().splitlines()) for path in scenes.glob("train/labels/*.txt"))
    for source in (scenes, scenes / "data.yaml", tmp_path):
        report = json.loads(invoke("data", "inspect", source, "--json").stdout)
        assert report["classes"] == ["fish", "jellyfish", "starfish"]
        assert (report["splits"]["train"]["images"], report["splits"]["train"]["boxes"]) == (16, rows)


def test_inspect_lists_errors_and_keeps_names_as_text(tmp_path):
    files = {
        "data.yaml": 'names: ["[bold]\\e[2J"]',
        "train/images/a.jpg": (9, 9),
        "train/labels/a.txt": "3 .5 .5 .1 .1",
    }
    done = invoke("data", "inspect", write_files(tmp_path, files))
    assert done.exit_code == 1
    assert "[bold]\\x1b[2J" in done.stdout
    assert "a.txt:1: class 3" in done.stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("data inspect {tmp}/absent", "does not exist"),
        ("data inspect {tmp}", "Found no dataset"),
        ("data shard {data} {data}", "other files"),
        ("status {tmp}", "no run at"),
        ("resume {tmp} --slots 0", "slots: "),
        ("export {data}/data.yaml", "Not a directory"),
        ("search --data {data} --out {tmp}/run --model yolo", "Did you mean"),
        ("search --data {data} --out {tmp}/run --weights {tmp}/absent.pt", "does not exist"),
        ("search --data {data} --out {tmp}/run --time 8", "name its units"),
        ("search --data {data} --out {tmp}/run --from {tmp}/absent", "no run at"),
        (
            "search --data {data} --out {tmp}/run --backbone none --imgsz 64 --epochs 10 --final-epochs 100",
            "budget of at least 80",
        ),
        ("train --data {data} --out {tmp}/out --hyp {data}/data.yaml", "Unknown setting 'train'"),
        ("eval {data}/data.yaml --data {data}", "not a weights file"),
        ("train --data {data} --out {tmp}/out --model yolov5-n --without simam", "Unknown yolov5-n part 'simam'"),
        ("train --data {data} --out {tmp}/out --backbone hf-hub:someone/model", "must be timm/NAME"),
        (
            "train --data {data} --out {tmp}/out --backbone timm/resnett18.a1_in1k",
            "Did you mean timm/resnet18.a1_in1k",
        ),
        ("enhance {data}/train --out {data}", "could be overwritten"),
        ("enhance {data}/train/images --out {data}/train/labels", "other files"),
        ("predict x.pt {data}/data.yaml --out {tmp}/out", "Found nothing to read"),
        ("predict x.pt {data} --out {tmp}/out --conf nan", "--conf must be"),
        ("convert {tmp}/best.pt -o {tmp}/best.pt", "must end in .onnx"),
        ("demo --out {data}", "other files"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(scenes, tmp_path, command, message):
    done = invoke(*(word.format(data=scenes, tmp=tmp_path) for word in command.split()))
    assert (done.exit_code, done.stdout) == (1, "")
    assert message in done.stderr
    assert not list(tmp_path.iterdir())


def commands_of(group, path=()):
    for name, command in group.commands.items():
        yield (*path, name), command
        if hasattr(command, "commands"):
            yield from commands_of(command, (*path, name))


@pytest.mark.parametrize(("path", "command"), list(commands_of(main)), ids=str)
def test_every_command_has_an_example_with_its_own_options(path, command):
    example = invoke(*path, "--help").stdout.partition("Example:")[2].split("\n")[1].split()
    assert example[: len(path) + 1] == ["aro", *path]
    assert {word for word in example if word[0] == "-"} <= {name for each in command.params for name in each.opts}


def test_a_dry_run_prints_a_spec_that_means_the_same_and_stores_nothing(scenes, tmp_path):
    options = "--data", scenes, "--out", tmp_path / "run", "--dry-run"
    options += "--model", "yolov5-n", "--backbone", "none"
    shown = invoke("search", *options, "--imgsz", 64, "--epochs", 50, "--batch", 4, "--slots", 64).stdout
    assert f"with {min(cores(), 64)} at once" in shown.partition("# Estimated time: ")[2]
    (tmp_path / "spec.yaml").write_text(shown)
    spec = load_spec(tmp_path / "spec.yaml", {})
    flags = {"model": "yolov5-n", "backbone": "none", "imgsz": 64, "batch": 4}
    assert detector_space(spec) == detector_space(load_spec(None, flags), images=16)
    assert (spec.options["imgsz"], spec.early_stop, (tmp_path / "run").exists()) == (64, True, False)
