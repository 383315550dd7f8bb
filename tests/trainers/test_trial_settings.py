"""A trial's model, size, length and cost follow its values, and its metrics are its own."""

import dataclasses

import pytest
from msgspec.structs import replace

from aro_cluster.driver.assignments import assignment_of, start_record
from aro_cluster.driver.trial import run_trial
from aro_cluster.results.export import export
from aro_cluster.run.checkpoints import weights_key
from aro_cluster.run.records import TrialEnded
from aro_cluster.run.replay import Run
from aro_cluster.trainers.built_in import BuiltInTrainer, _warm_data
from aro_cluster.trainers.function import FunctionTrainer
from aro_cluster.trainers.kinds import trainer_of
from aro_cluster.trainers.specs import load_spec
from aro_detector.training.hyp_file import load_train_settings
from aro_detector.training.weights import Weights
from support import ToyTrainer, invoke, new_run, play


def start(run, **values):
    """Starts the search's next trial, with values that no space offers yet."""
    candidate = run.search.ask()
    run.record(start_record(run, dataclasses.replace(candidate, values=candidate.values | values), seed=5))
    return assignment_of(run, candidate.trial, threads=1, devices=1)


def test_trials_of_one_run_train_and_export_their_own_model_size_and_length(dataset, tmp_path):
    run = new_run(dataset, tmp_path / "run", model="wbi-yolosf-n", imgsz=96, epochs=1, batch=8)
    for values in ({"model": "yolov5-n", "imgsz": 64, "epochs": 2}, {"model": "yolov5-n"}):
        assignment = replace(start(run, **values), record=None)
        *_, ended = run_trial(trainer_of(run), assignment, run.store)
        assert ended.status == "complete", ended.traceback
        assert [data.imgsz for data in _warm_data.values()] == [values.get("imgsz", 96)]
        run.record(ended)
    run = Run.open(run.store.location)
    assert run.search.spent == 3
    for trial, expected in enumerate([("yolov5-n", 64, 2), ("yolov5-n", 96, 1)]):
        weights = Weights.from_bytes(run.store.read(weights_key(trial)), "weights")
        assert (weights.architecture.model, weights.imgsz, len(run.ended[trial].curve)) == expected
        export(run, output=tmp_path / "best.yaml", number=trial)
        settings = load_train_settings(tmp_path / "best.yaml", {})
        assert (settings.model, settings.imgsz, settings.epochs) == expected


def test_the_budget_is_charged_the_trainers_cost_also_in_a_replay(dataset, tmp_path, monkeypatch):
    run, point = new_run(dataset, tmp_path, epochs=10), {"fitness": 0.5, "seconds": 1.0}
    with monkeypatch.context() as patch:
        patch.setattr(BuiltInTrainer, "cost", lambda self, values, epochs: 4 * epochs)
        usual, short = start(run), start(run, epochs=4)
    assert (bool(usual.stop_epochs), short.stop_epochs) == (True, ())
    run.record(TrialEnded(usual.trial, "failed", [point] * 2, 0))
    run.record(TrialEnded(short.trial, "complete", [point] * 4, 0))
    assert Run.open(str(tmp_path)).search.spent == 4 * 2 + 4 * 4


def test_the_names_in_a_functions_space_are_never_options():
    spec = load_spec(None, {"trainer": "module:train", "epochs": 7})
    settings = FunctionTrainer.settings(spec, {"epochs": 2, "imgsz": "large", "model": 3})
    assert (settings.epochs, settings.imgsz, settings.model) == (7, 640, "")


class WithoutMap(ToyTrainer):
    def start(self, assignment, checkpoint):
        training = super().start(assignment, checkpoint)
        epochs = training.epochs
        training.epochs = lambda: ({"fitness": each["map50"], "recall": 0.25} for each in epochs())
        training.test_scores = lambda: {"fitness": 0.125, "recall": 0.5}
        return training


def test_a_whole_run_needs_no_map(dataset, tmp_path):
    run = play(new_run(dataset, tmp_path / "run", budget=12), WithoutMap(tmp_path / "log", noise=0.01))
    assert run.best.final("recall") == pytest.approx(0.25)
    assert "defaults: fitness 0.1250\n" in invoke("status", tmp_path / "run").stdout
    assert [invoke(command, tmp_path / "run").exit_code for command in ("export", "report")] == [0, 0]
