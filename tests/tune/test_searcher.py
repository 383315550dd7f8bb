from pathlib import Path

import pytest
from ray import tune

from aro_cluster import AROScheduler, AROSearch
from aro_cluster.search.stopping import stop_epochs_for

SPACE = {
    "lr": tune.loguniform(1e-4, 1),
    "net": {
        "depth": tune.randint(1, 4),
        "widths": [tune.qrandint(8, 32, 8), 64],
        "act": tune.choice(["relu", None]),
    },
    "drop": tune.quniform(0, 0.5, 0.25),
    "name": "constant",
}


def suggestions(searcher, score, first=0, count=None):
    configs = []
    while len(configs) != count and (config := searcher.suggest(str(first + len(configs)))) != searcher.FINISHED:
        searcher.on_trial_complete(str(first + len(configs)), {"m": score(config)})
        configs.append(config)
    return configs


def test_in_a_plain_tuner(ray_cluster, tmp_path):
    def trainable(config):
        if config["lr"] == 0.5:
            raise ValueError("bad")
        return {"loss": abs(config["lr"] - 0.01)}

    points = [{"lr": 0.01, "net": {"depth": 2}}, {"lr": 0.5}]
    searcher = AROSearch(budget=10, seed=0, points_to_evaluate=points, population=3)
    config = tune.TuneConfig("min", "loss", searcher, num_samples=-1, max_concurrent_trials=2, reuse_actors=True)
    run_config = tune.RunConfig(storage_path=str(tmp_path), verbose=0)
    results = tune.Tuner(trainable, param_space=SPACE, tune_config=config, run_config=run_config).fit()
    assert (len(results), results.num_errors) == (10, 1)
    best = results.get_best_result().config
    assert (best["lr"], best["net"]["depth"], best["name"]) == (0.01, 2, "constant")


def test_with_the_scheduler_the_budget_counts_full_trainings(ray_cluster, tmp_path):
    def trainable(config):
        for epoch in range(1, 100):
            tune.report({"loss": abs(config["x"] - 0.3) + 1 / epoch})

    searcher = AROSearch({"x": tune.uniform(0, 1)}, "loss", "min", budget=10, seed=0)
    config = tune.TuneConfig("min", "loss", searcher, AROScheduler(12), -1, 1, reuse_actors=True)
    results = tune.Tuner(
        trainable, tune_config=config, run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0)
    ).fit()
    epochs = [result.metrics["training_iteration"] for result in results]
    assert (max(epochs), results.num_errors) == (12, 0)
    assert len(epochs) > 10  # What the stopped trials saved went to more than the budget's ten.
    assert set(epochs) <= {*stop_epochs_for(12), 12}
    assert 9 * 12 < sum(epochs) <= 10 * 12
    assert results.get_best_result().config["x"] == pytest.approx(0.3, abs=0.05)


def test_values_are_those_that_tune_itself_samples():
    configs = suggestions(AROSearch(SPACE, "m", "max", budget=200, seed=0, strategy="random"), lambda config: 0)
    for domain, values in [
        (SPACE["net"]["depth"], [config["net"]["depth"] for config in configs]),
        (SPACE["net"]["widths"][0], [config["net"]["widths"][0] for config in configs]),
        (SPACE["net"]["act"], [config["net"]["act"] for config in configs]),
        (SPACE["drop"], [config["drop"] for config in configs]),
    ]:
        assert set(values) == set(domain.sample(size=500, random_state=0))
    assert 0.35 < sum(config["lr"] < 0.01 for config in configs[:100]) / 100 < 0.65
    assert all(config["net"]["widths"][1] == 64 for config in configs)


def test_minimising_is_maximising_the_negative():
    def searched(mode, sign):
        return suggestions(AROSearch(SPACE, "m", mode, budget=40, seed=1), lambda config: sign * config["lr"])

    assert searched("min", 1) == searched("max", -1) != searched("max", 1)


def test_save_and_restore(tmp_path):
    original, restored = AROSearch(SPACE, "m", "max", budget=30), AROSearch(budget=1)
    suggestions(original, lambda config: config["lr"], count=12)
    original.save(tmp_path / "state")
    restored.restore(tmp_path / "state")
    rest = [suggestions(each, lambda config: config["lr"], first=12) for each in (original, restored)]
    assert rest[0] == rest[1]
    assert len(rest[0]) == 18


@pytest.mark.parametrize(
    ("space", "points", "message"),
    [
        ({"x": tune.randn()}, None, "x: AROSearch needs bounds"),
        ({"x": tune.sample_from(lambda _: 1)}, None, "x: AROSearch needs bounds"),
        ({"x": tune.grid_search([1, 2])}, None, "grids"),
        ({"x": tune.choice([{"y": tune.uniform(0, 1)}])}, None, "inside a choice"),
        ({"x": 1}, None, "nothing to search"),
        (SPACE, [{"rate": 0.1}], "not in the space"),
        (SPACE, [{"lr": 2}], "lr must be from"),
    ],
)
def test_what_it_cannot_search_is_refused(space, points, message):
    with pytest.raises(ValueError, match=message):
        AROSearch(space, budget=5, points_to_evaluate=points)


def test_a_searcher_that_release_0_3_saved_goes_on():
    """It was saved after 12 of 20 trials, whose score was `x`."""
    searcher = AROSearch(budget=1)
    searcher.restore(str(Path(__file__).parents[1] / "fixtures/v3/searcher.pickle"))
    scores = []
    while (config := searcher.suggest(str(len(scores)))) != searcher.FINISHED:
        searcher.on_trial_complete(str(len(scores)), {"m": config["x"]})
        scores.append(config["x"])
    assert len(scores) == 8
    assert max(scores) > 0.9
