"""Tunes the gradient descent of a small regression, and reads the results as an Arrow table."""

import numpy as np

from aro_cluster import api


def train(values, trial):
    rng = np.random.default_rng(trial.seed)
    inputs = rng.normal(size=(256, 8))
    targets, weights = inputs.sum(1) + rng.normal(0, 0.5, 256), np.zeros(8)
    for _ in range(trial.epochs):
        weights -= values["lr"] * (inputs.T @ (inputs @ weights - targets) / 256 + values["decay"] * weights)
        yield -np.square(weights - 1).mean()  # Higher is better.


if __name__ == "__main__":
    space = {"lr": {"low": 1e-3, "high": 1.0, "log": True}, "decay": {"low": 0.0, "high": 0.5}}
    results = api.search(trainer=train, space=space, epochs=10, budget=20, out="runs/regression")
    print(results.trials().sort_by([("fitness", "descending")]).select(["trial", "fitness", "hp.lr"]).slice(0, 3))
    print(results.status().conclusion.summary)
    print(results.hyperparameters())
