"""The suite that is built from the table of real trainings."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit

from aro_cluster.trainers.staged import knowledge


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")


def made_up_fitness(setting):
    steepness = {"a": 1.0, "b": 0.4}[setting.data]
    grown = steepness * np.log(setting.imgsz / 200) + np.tanh(np.log(setting.epochs / 15))
    return expit(grown - 8 * (setting.moves.get("lr", 0) - 0.1) ** 2)


@pytest.fixture
def made_up_surface():
    from table.rows import Row, Setting
    from table.surface import Surface

    grid = itertools.product("ab", (128, 224, 320), (5, 20, 50), ({}, {"lr": -0.3}, {"lr": 0.3}))
    settings = [Setting(data, "m", "b", size, epochs, moves=moves) for data, size, epochs, moves in grid]
    curves = [made_up_fitness(each) * (np.arange(1, each.epochs + 1) / each.epochs) ** 2 for each in settings]
    pairs = zip(settings, curves, strict=True)
    return Surface([Row(each, 300, 50, 0.1, {}, "cpu", curve.tolist(), []) for each, curve in pairs])


def test_the_surface_finds_the_scores_between_the_rows(made_up_surface):
    from table.rows import Setting

    between = [Setting(data, "m", "b", 160, 30, moves={"lr": lr}) for data in "ab" for lr in (-0.15, 0.1)]
    assert made_up_surface.fitness(between) == pytest.approx(list(map(made_up_fitness, between)), abs=0.03)
    assert made_up_surface.course(between[0], np.array([0.5, 1])) == pytest.approx([0.25, 1])


def test_a_row_that_is_left_out_is_forecast_without_it(made_up_surface):
    from table.surface import Surface

    first, *others = made_up_surface.rows
    odd = type(first)(first.setting, 300, 50, 0.1, {}, "cpu", [0.9] * 5, [])
    assert Surface([odd, *others]).left_out()[0] == pytest.approx(first.final_fitness, abs=0.06)


def test_the_defaults_are_the_recipe_and_cost_one_training():
    from tuners.problems import EPOCHS
    from tuners.recorded import Recorded

    aquarium = Recorded(0)
    defaults = aquarium.defaults | {"imgsz": 320, "epochs": 50}
    # As benchmarks/results/starts.jsonl has it: mAP50 0.707 and mAP50-95 0.337.
    assert aquarium.scores([defaults], np.array([EPOCHS]))[0, 0] == pytest.approx(0.374, abs=0.03)
    assert aquarium.cost(aquarium.defaults) == 1
    assert aquarium.cost(defaults | {"epochs": 25}) == pytest.approx(aquarium.cost(defaults) / 2)


def test_a_peer_pays_for_the_work_of_its_trials():
    from tuners.clock import simulate
    from tuners.peers import peer_named
    from tuners.problems import EPOCHS
    from tuners.recorded import Recorded

    problem = Recorded(1)
    trials = simulate(peer_named("random+asha", problem, 4, 0), problem, 1, [0])
    costs = [each.epochs / EPOCHS * problem.cost(each.values) for each in trials]
    assert sum(costs[:-1]) < 4 <= sum(costs)
    assert len(trials) > 8


def test_the_staged_search_has_not_seen_its_dataset(monkeypatch):
    from tuners import staged
    from tuners.recorded import Recorded

    seen, learned = set(), staged.learned
    monkeypatch.setattr(staged, "learned", lambda rows: seen.update(r.setting.data for r in rows) or learned(rows))
    knowledge.knowledge.cache_clear()
    monkeypatch.setattr(knowledge, "FILE", None)  # The shipped prior has seen every dataset.
    problem = Recorded(0)
    answer = staged.staged_answer(problem, 1, 0)
    assert seen == {"chess", "fish", "bccd"}
    assert 0.5 < problem.cost(answer) < 1
