"""Staged searches in a made-up world, whose best choices are known."""

import msgspec
import numpy as np
import pytest

from aro_cluster.report import render
from aro_cluster.results.conclusion import conclusion_of
from aro_cluster.results.export import exported_settings
from aro_cluster.results.status import current_status
from aro_cluster.results.tables import Tables
from aro_cluster.run.replay import Run
from aro_cluster.run.spec import seconds_in
from aro_cluster.search.staged.beliefs import loss_terms
from aro_datasets.dataset.shards import open_dataset
from aro_datasets.errors import AroError
from staged_world import World, gflops


@pytest.fixture
def search(scenes, tmp_path, monkeypatch):
    def search(world=None, slots=1, trials=None, out="run", **flags):
        world = (world or World()).install(monkeypatch)
        return world, world.play(world.create(open_dataset(str(scenes)), tmp_path / out, **flags), slots, trials)

    return search


def result(run):
    return run.values(conclusion_of(run).exported_trial)


def moves(run):
    return [each.candidate.move for each in run.started.values()]


@pytest.mark.parametrize(
    ("time", "slots", "epoch_seconds"), [("20m", 1, 20), ("2h", 1, 20), ("1h", 2, 8), ("30m", 3, 3), ("10m", 6, 2)]
)
def test_it_ends_within_a_twentieth_of_the_time_with_a_confirmed_model(search, time, slots, epoch_seconds):
    _, run = search(World(epoch_seconds), slots, time=time, seed=slots)
    assert run.course.finished
    assert 0.95 < run.seconds_used() / seconds_in(time) < 1.05
    conclusion = conclusion_of(run)
    assert conclusion.outcome == "better"
    lengths = [run.length(trial) for trial in conclusion.fresh_runs]
    assert max(lengths) <= 1.1 * min(lengths)


@pytest.mark.parametrize("part", ["dinov2", "mobilenet", "resnet"])
def test_the_race_finds_a_start_that_is_clearly_best(search, part):
    _, run = search(World(levels={part: 0.8}), budget=4)
    assert part in result(run)["backbone"]


def test_the_budget_counts_compute_and_tuning_is_cheap(search):
    world, run = search(World(lr_effect=0.08), budget=20)
    assert 18 < current_status(run).spent <= 20.1
    tuned = list(run.search.history.rows)
    assert len(tuned) > 20
    assert run.cost(run.ended[tuned[0]]) < run.cost(run.ended[conclusion_of(run).exported_trial]) / 4
    assert world.true_score(result(run)) > 1.05 * world.true_score(result(run) | {"lr": run.defaults["lr"]})
    assert any("still climbing" in line for line in world.lines)


def test_cut_defaults_are_named_and_whole_ones_are_those_of_aro_train(search):
    _, hurried = search(time="20m")
    assert "The defaults were cut to" in conclusion_of(hurried).summary
    assert "<h1>The result beats a smaller training of the defaults" in render(hurried)
    _, roomy = search(out="roomy", budget=10)
    assert "cut" not in conclusion_of(roomy).summary
    assert [roomy.values(roomy.baseline.trial)[name] for name in ("model", "imgsz", "epochs")] == [
        "yolov5-n",
        640,
        50,
    ]


@pytest.mark.parametrize(
    ("limit", "most"), [({"max_latency": 30}, 3), ({"max_gflops": 8}, 8), ({}, 2 * 230 * 0.64**2)]
)
def test_nothing_over_the_limit_is_trained(search, limit, most):
    _, run = search(budget=6, **limit)
    rows = Tables(run).trials().to_pylist()
    assert all(row["gflops"] == gflops(row["hp.backbone"], row["hp.imgsz"]) <= most for row in rows)
    front = [each for each in current_status(run).trade_off if not each.beaten]
    assert [each.fitness for each in front] == sorted(each.fitness for each in front)
    assert front[-1].fitness == max(row["fitness"] or 0 for row in rows)


@pytest.mark.parametrize("fixed", [{}, {"model": "yolov5-n", "imgsz": 96, "epochs": 2}])
def test_a_limit_that_nothing_meets_is_refused_before_anything_is_stored(search, tmp_path, fixed):
    with pytest.raises(AroError, match=r"Nothing is within the limit of 0.5 ms. The quickest is .* at 96 px"):
        search(max_latency=0.5, **fixed)
    assert not list(tmp_path.glob("run/*"))


@pytest.mark.parametrize(
    "fixed",
    [{"imgsz": 224}, {"epochs": 20}, {"imgsz": 288, "epochs": 20}, {"backbone": "none"}, {"model": "yolov5-s"}],
)
def test_the_result_has_what_the_user_fixed_and_no_trial_is_larger(search, fixed):
    _, run = search(budget=9, **fixed)
    assert exported_settings(run).items() >= fixed.items()
    for name in fixed.keys() & {"imgsz", "epochs"}:
        assert max(run.values(trial)[name] for trial in run.started) == fixed[name]


def test_a_spec_lists_networks_and_conditions_on_them(search):
    lite = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
    space = {
        "backbone": [lite, "none"],
        "imgsz": {"choices": [128, 288]},
        "degrees": {"low": 40, "high": 50, "when": {"backbone": lite}},
        "backbone_lr": 0.3,
    }
    _, run = search(budget=9, model="yolov5-n", space=space)
    trials = [run.values(trial) for trial in run.started]
    assert {(each["backbone"], each["degrees"] >= 40, each.get("backbone_lr")) for each in trials} == {
        (lite, True, 0.3),
        ("none", False, None),
    }
    assert result(run)["imgsz"] in (128, 288)


@pytest.mark.parametrize(
    ("when", "message"),
    [
        ({"model": "yolov5-lite-x"}, "degrees: in `when`: Unknown model"),
        ({"backbone": "resnet"}, "backbone must be"),
    ],
)
@pytest.mark.parametrize("fixed", [{}, {"model": "yolov5-n", "imgsz": 64, "epochs": 2}])
def test_a_condition_on_a_network_that_cannot_exist_is_refused(search, when, message, fixed):
    with pytest.raises(AroError, match=message):
        search(budget=9, space={"degrees": {"low": 40, "high": 50, "when": when}}, **fixed)


def test_a_condition_that_holds_for_no_network_gets_a_note(search):
    space = {"degrees": {"when": {"backbone": "timm/resnet81"}}, "scale": {"when": {"model": "yolov5-lite-s"}}}
    world, _ = search(budget=9, trials=0, space=space)
    assert world.lines == [
        "The space's degrees is left out: its `when` holds for none of the networks that are searched."
    ]


def test_a_search_that_is_killed_at_any_stage_goes_on_as_it_would_have(search):
    _, whole = search(budget=8, out="whole")
    assert {"race", "given", "opening", "proof"} <= set(moves(whole))
    _, run = search(budget=8, trials=0)
    for trial in [*range(1, len(whole.started) - 3, 3), *range(len(whole.started) - 3, len(whole.started)), None]:
        run = World().play(Run.open(run.store.location), trials=trial)
    assert [each.candidate for each in run.started.values()] == [each.candidate for each in whole.started.values()]
    assert conclusion_of(Run.open(run.store.location)) == conclusion_of(whole)


def test_an_extension_searches_first_and_a_small_one_keeps_the_model(search):
    world, run = search(time="20m")
    first, trials = conclusion_of(run), len(run.started)
    world.play(run, time_limit=21 * 60)
    assert (conclusion_of(run), len(run.started), run.over) == (first, trials, True)
    assert "could not pay for a better model" in world.lines[-1]
    world.play(run, time_limit=3 * 3600)
    assert moves(run)[trials] != "proof"
    assert conclusion_of(run).fitness > first.fitness
    assert run.seconds_used() > 0.95 * 3 * 3600


def test_a_size_that_fails_is_not_tried_again(search):
    _, run = search(
        World(fails=lambda values: values["imgsz"] > 150 and "dinov2" in values["backbone"]), time="3h"
    )
    assert conclusion_of(run).fitness > 0.4
    assert 0 < sum(each.broke for each in run.ended.values()) < 7


def test_a_search_whose_first_trials_fail_stops_and_goes_on_once_mended(search, tmp_path, monkeypatch):
    with pytest.raises(AroError, match="No trial has completed"):
        search(World(fails=lambda values: True), budget=3)
    run = World().install(monkeypatch).play(Run.open(str(tmp_path / "run")))
    assert conclusion_of(run).outcome == "better"


def test_no_gain_is_claimed_where_there_is_none(search):
    same = {"imgsz": 96, "epochs": 10, "budget": 12, "space": {"model": ["yolov5-n"], "backbone": ["none"]}}
    runs = [search(World(lr_effect=0), out=str(seed), seed=seed, **same)[1] for seed in range(16)]
    assert all(run.course.proofs for run in runs)
    assert sum(conclusion_of(run).outcome == "better" for run in runs) <= 2  # At 2.5%, three are rarer than 1%.


def test_the_status_is_plain_data(search):
    _, run = search(time="20m")
    status = msgspec.to_builtins(current_status(run))
    assert (status["model"], status["epochs"]) == (result(run)["model"], result(run)["epochs"])
    assert status["limit"].startswith("188 GFLOPs, twice the defaults'")


@pytest.mark.parametrize("seed", range(2))
def test_a_large_extension_hands_back_its_best_model_and_compares_it_with_the_whole_defaults(search, seed):
    world, run = search(World(4), slots=2, time="10m", seed=seed)
    first = conclusion_of(run)
    assert first.defaults_were_cut
    world.play(run, slots=2, time_limit=5400)
    second = conclusion_of(run)
    assert second.fitness > first.fitness
    assert not second.defaults_were_cut
    assert run.course.proofs[-1].looks_before == 1


def test_a_lost_final_training_leaves_the_best_other_one(search):
    _, run = search(World(fails=lambda values: values["imgsz"] == 288), imgsz=288, time="20m")
    conclusion = conclusion_of(run)
    assert (conclusion.outcome, conclusion.fitness) == ("unconfirmed", run.best.fitness)
    assert "The best training is" in conclusion.summary


def test_final_trainings_that_keep_diverging_end_the_search(search):
    _, run = search(World(fails=lambda values: values["epochs"] == 77, failure="diverged"), epochs=77, budget=3)
    assert run.course.finished
    assert 1 <= run.course.looks <= 2


def test_a_fixed_training_that_cannot_fit_says_what_time_it_needs(search, tmp_path):
    world = World()
    with pytest.raises(AroError, match=r"does not fit in the time.* --time \d+m") as refusal:
        search(world, time="3m", imgsz=640, epochs=50, model="yolov5-s", space={"backbone": {}})
    run = world.play(Run.open(str(tmp_path / "run")), time_limit=seconds_in(str(refusal.value).split()[-1]))
    assert (result(run)["imgsz"], result(run)["epochs"], run.course.finished) == (640, 50, True)


class SlowWhenLarge(World):
    def pace(self, values):
        return super().pace(values) * (2 if values["epochs"] == 40 else 1)


def test_a_fixed_length_that_proves_too_slow_is_shortened_and_not_lost(search):
    _, run = search(SlowWhenLarge(60), time="20m", epochs=40)
    conclusion = conclusion_of(run)
    assert (run.course.finished, run.is_proof(conclusion.exported_trial)) == (True, True)
    assert 15 < result(run)["epochs"] < 40
    assert "40 epochs did not fit in the time" in conclusion.summary
    assert run.seconds_used() < 1.04 * 20 * 60


def test_what_a_fixed_length_leaves_is_spent_on_tuning(search):
    _, run = search(time="13m", epochs=40, imgsz=640)
    assert (result(run)["epochs"], len(run.search.history.rows) > 5) == (40, True)
    assert run.seconds_used() > 0.9 * 13 * 60


@pytest.mark.parametrize(("fixed_share", "device"), [(0.005, "toy (cpu)"), (0.6, "toy (cpu)"), (0.6, "toy")])
def test_the_final_size_is_timed_on_machines_unlike_the_recorded_ones(search, fixed_share, device):
    _, run = search(World(20, fixed_share, device), time="20m")
    final = run.regime(conclusion_of(run).exported_trial)
    raced = [run.regime(trial) for trial in run.started if not run.is_proof(trial)]
    assert 2 * max(each.imgsz for each in raced if each.network == final.network) >= final.imgsz
    assert 0.9 < run.seconds_used() / (20 * 60) < 1.04


def test_the_largest_budget_is_a_budget(search):
    _, run = search(budget=100_000, plateau=3, imgsz=96, epochs=5)
    assert run.course.finished


@pytest.mark.parametrize("epoch_seconds", [100, 400])
def test_slow_starts_of_trials_do_not_make_large_sizes_seem_cheap(search, epoch_seconds):
    _, run = search(World(epoch_seconds, start_seconds=60), time="20m")
    final = conclusion_of(run).exported_trial
    assert (run.is_proof(final), run.course.finished) == (True, True)
    assert run.length(final) > 0.6 * run.planned_length(final)
    assert run.ended[final].seconds > 0.55 * 20 * 60


def test_pixels_make_up_for_no_epochs_once_the_objects_are_large():
    small, large, larger = loss_terms(np.array([[2, 4], [0.5, 4], [0.2, 4]]), (1, 1, 1))[:, 1]
    assert (small, large, larger) == pytest.approx((8, 2.4, 2.4))
