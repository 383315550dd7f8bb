"""A staged search of real detectors on a real Ray, as a user runs it."""

import json

import msgspec
import pytest

from aro_cluster.driver.assignments import assignment_of
from aro_cluster.run.replay import Run
from aro_cluster.trainers import FITTED_LENGTH
from aro_cluster.trainers.kinds import trainer_of
from aro_datasets.text import read_yaml
from support import PAPER, ToyTrainer, aro, invoke, new_run, play, read_table

SPEC = """\
backbone: none
imgsz: 96
epochs: 4
batch: 4
budget: 3
slots: 1
space:
  model: [yolov5-n, yolov5-lite-s]
  imgsz: {choices: [64, 96]}
  epochs: {high: 12}
"""


@pytest.fixture(scope="module")
def searched(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("staged")
    (folder / "spec.yaml").write_text(SPEC)
    command = "search", folder / "spec.yaml", "--data", scenes, "--out", folder / "run", "--max-gflops", 5
    return folder / "run", command, aro(*command)


def test_best_pt_has_the_reported_fitness_and_best_yaml_repeats_it(searched, scenes, tmp_path):
    run, _, done = searched
    assert "Limit     5 GFLOPs" in done.stderr
    assert f"Weights   {run / 'best.pt'}" in done.stdout
    settings = read_yaml(run / "best.yaml")
    scores = json.loads(invoke("eval", run / "best.pt", "--data", scenes, "--json").stdout)
    assert scores["map50"] == pytest.approx(settings["source"]["map50"], abs=2e-3)
    aro("train", "--hyp", run / "best.yaml", "--data", scenes, "--out", tmp_path / "again")
    assert read_table(tmp_path / "again", "epochs.parquet")[-1]["fitness"] == settings["source"]["fitness"]
    assert all(row["ms"] > 0 for row in read_table(run))


def test_the_command_repeats_without_training_and_the_report_has_the_trade_off(searched):
    run, command, _ = searched
    before = read_table(run)
    (run / "best.pt").unlink()
    assert invoke(*command).exit_code == 0
    assert (read_table(run), (run / "best.pt").is_file()) == (before, True)
    assert "max_gflops: was 5.0, is now 6.0" in invoke(*command[:-1], 6).stderr
    assert invoke("report", run).exit_code == 0
    assert 'id="trade-off"' in (run / "report.html").read_text()


def test_a_real_training_shortens_itself_and_keeps_that_length_after_an_interruption(searched):
    run = Run.open(str(searched[0]))
    assignment = msgspec.structs.replace(assignment_of(run, 0, 1, 1), epochs=50, seconds=0.0, lengths=(4, 60))
    training = trainer_of(run).start(assignment, None)
    points = training.epochs()
    assert [next(points)[FITTED_LENGTH] for _ in range(2)] == [50, 4]
    resumed = trainer_of(run).start(assignment, training.checkpoint())
    assert len(list(resumed.epochs())) == len(list(points)) == 2


def test_a_dry_run_prints_the_plan_and_a_spec_that_means_the_same(searched, tmp_path):
    _, (_, spec, *command), _ = searched
    shown = invoke("search", spec, *command, "--dry-run").stdout
    assert all(f"# {part} " in shown for part in ("Limit", "Choice", "Defaults", "Final"))
    (tmp_path / "shown.yaml").write_text(shown)
    assert invoke("search", tmp_path / "shown.yaml", *command).exit_code == 0


def test_a_command_from_before_stages_goes_on_with_its_run(dataset, scenes, tmp_path):
    run = play(new_run(dataset, tmp_path / "run", budget=1), ToyTrainer(tmp_path / "log"))
    flags = [f"--{name}={value}" for name, value in PAPER.items()]
    done = invoke("search", "--data", scenes, "--out", tmp_path / "run", "--epochs", 3, "--budget", 1, *flags)
    assert (done.exit_code, Run.open(str(tmp_path / "run")).ended) == (0, run.ended), done.stderr
