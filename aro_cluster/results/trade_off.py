"""Accuracy against latency, among the models that a staged search has trained."""

import msgspec

from aro_cluster.run.replay import Run


class ModelTried(msgspec.Struct, frozen=True):
    """A network at one image size, with its best training."""

    network: str
    imgsz: int
    ms: float
    gflops: float
    trial: int
    epochs: int
    fitness: float
    beaten: bool
    """Whether a quicker one has scored as well."""


def trade_off(run: Run) -> list[ModelTried]:
    """Lists them by latency, the quickest first."""
    if not (levers := run.levers):
        return []
    by_fitness = sorted(run.complete, key=lambda each: each.fitness or 0)
    best = {run.regime(each.trial)[:2]: each for each in by_fitness}
    tried: list[ModelTried] = []
    for index, size in sorted(best, key=lambda key: levers.networks[key[0]].ms[key[1]]):
        network, trial = levers.networks[index], best[index, size]
        fitness = trial.fitness or 0
        beaten = any(each.fitness >= fitness for each in tried)
        speed = network.ms[size], network.gflops[size]
        tried.append(ModelTried(network.name, size, *speed, trial.trial, len(trial.curve), fitness, beaten))
    return tried
