"""AROSearch and AROScheduler in a Tuner of your own. Ray starts with its own defaults."""

import math

from ray import tune

from aro_cluster import AROScheduler, AROSearch


def train(config):
    for epoch in range(1, 11):
        tune.report({"loss": abs(math.log10(config["lr"]) + 2.5) + abs(config["depth"] - 5) / 4 + 1 / epoch})


if __name__ == "__main__":
    results = tune.Tuner(
        train,
        param_space={"lr": tune.loguniform(1e-4, 1e-1), "depth": tune.randint(1, 9)},
        tune_config=tune.TuneConfig(
            metric="loss",
            mode="min",
            search_alg=AROSearch(budget=12, seed=0, points_to_evaluate=[{"lr": 0.01, "depth": 3}]),
            scheduler=AROScheduler(max_t=10),
            num_samples=-1,
            max_concurrent_trials=2,
            reuse_actors=True,
        ),
    ).fit()
    print(results.get_best_result().config)
