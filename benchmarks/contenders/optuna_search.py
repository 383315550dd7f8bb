"""Optuna's GPSampler with pruning over our trainer, until it is ended. It leaves a line for each trial."""

import functools
import math
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec
import optuna
from arms.sizing import SIZES, Pace
from start_rows import append_line
from tuners.peers import distribution_of

from aro_cluster.search.space import Parameter, Space
from aro_cluster.trainers.built_in import BuiltInTrainer
from aro_cluster.trainers.space import SpaceAndDefaults
from aro_cluster.trainers.specs import load_spec
from aro_datasets.dataset.shards import open_dataset
from aro_detector.config.recipes import SEARCHED_NETWORKS
from aro_detector.config.settings import TrainOptions, TrainSettings
from aro_detector.data.loading import TrainingData
from aro_detector.training.starting_weights import starting_weights
from aro_detector.training.startup import start_runtime
from aro_detector.training.trainer import DivergedError, Trainer
from aro_detector.training.weights import Weights
from contenders.job import Job

TRIALS = "trials.jsonl"
_LEAST_EPOCHS = 4
_RUNG = 3
"""A trial is judged after a third of its epochs, and the best third go on."""


class Tried(msgspec.Struct, frozen=True):
    settings: dict[str, Any]
    """Those of `aro train`."""
    fitness: list[float]
    """After each epoch. A pruned or diverged trial has too few."""


class _Problem:
    """The space and the trainings. The images and the pretrained starts stay loaded, as in our own workers."""

    def __init__(self, job: Job) -> None:
        self._threads, self._dataset, self._longest = job.threads, open_dataset(job.data), job.options["longest"]
        self._paces = [Pace(*each) for each in job.options["paces"]]
        self._data = functools.lru_cache(1)(functools.partial(TrainingData, self._dataset))

    def openings(self) -> list[dict[str, Any]]:
        """Each network's defaults, at the size and length that the other arms' rule gives it."""
        points = []
        for network, pace in enumerate(self._paces):
            imgsz = pace.size_for(self._longest)
            levers = {
                "network": network,
                "size": SIZES.index(imgsz),
                "epochs": pace.epochs_in(self._longest, imgsz),
            }
            points.append(self._space(self._options(levers))[1] | levers)
        return points

    def parameters(self) -> list[Parameter]:
        """One flat space for all networks, since GPSampler draws at random what only some trials have."""
        largest = max(pace.size_for(self._longest, _LEAST_EPOCHS) for pace in self._paces)
        most = max(_LEAST_EPOCHS, *(pace.epochs_in(self._longest, SIZES[0]) for pace in self._paces))
        found = [
            Parameter("network", choices=tuple(range(len(self._paces)))),
            Parameter("size", 0, SIZES.index(largest), integer=True),
            Parameter("epochs", _LEAST_EPOCHS, most, log=True, integer=True),
            *(each for point in self.openings() for each in self._space(self._options(point))[0]),
        ]
        return list({each.name: each for each in reversed(found)}.values())

    def settings(self, drawn: Mapping[str, Any]) -> dict[str, Any]:
        parameters, defaults = self._space(options := self._options(drawn))
        values = Space(parameters).settled({each.name: each.nearest(drawn[each.name]) for each in parameters})
        return options | {"hyperparameters": defaults | values}

    def trainer(self, settings: TrainSettings) -> Trainer:
        start, images = _start(settings.model, settings.backbone), self._dataset.summary.splits["train"].images
        runtime = start_runtime(self._threads, settings, images, start=start)
        data = self._data(settings.imgsz, runtime.device, settings.hyperparameters["enhance"])
        return Trainer(data, settings, runtime, start)

    def _options(self, drawn: Mapping[str, Any]) -> dict[str, Any]:
        """The sampler knows nothing of cost, so a trial that would take too much of the time is cut down."""
        (model, backbone), pace = SEARCHED_NETWORKS[drawn["network"]], self._paces[drawn["network"]]
        imgsz = min(SIZES[drawn["size"]], pace.size_for(self._longest, _LEAST_EPOCHS))
        epochs = min(drawn["epochs"], pace.epochs_in(self._longest, imgsz))
        return {"model": model, "backbone": backbone, "imgsz": imgsz, "epochs": epochs}

    def _space(self, options: Mapping[str, Any]) -> SpaceAndDefaults:
        return BuiltInTrainer.space(load_spec(None, {**options, "space": {"batch": {}}}), self._dataset.summary)


@functools.cache
def _start(model: str, backbone: str) -> Weights | None:
    data = starting_weights(TrainOptions(model=model, backbone=backbone))
    return Weights.from_bytes(data, backbone) if data else None


def _curve(trainer: Trainer, trial: optuna.Trial) -> list[float]:
    settings, fitness = trainer.settings, []
    with suppress(DivergedError, MemoryError), closing(trainer.epochs()) as epochs:
        for point in epochs:
            fitness.append(round(settings.fitness.of(point), 5))
            if len(fitness) == math.ceil(settings.epochs / _RUNG):
                trial.report(fitness[-1], 1)  # One step for all, since their lengths differ.
                if trial.should_prune():
                    break
    return fitness


def main(job: Job) -> None:
    problem = _Problem(job)
    parameters, openings = problem.parameters(), problem.openings()
    study = optuna.create_study(
        direction="maximize",
        # Its usual ten random trials would be the whole of a short search.
        sampler=optuna.samplers.GPSampler(seed=0, n_startup_trials=len(openings)),
        pruner=optuna.pruners.SuccessiveHalvingPruner(1, _RUNG),
    )
    for point in openings:
        study.enqueue_trial(
            {each.name: each.nearest(point[each.name]) for each in parameters if each.name in point}
        )
    while True:
        trial = study.ask({each.name: distribution_of(each) for each in parameters})
        settings = problem.settings(trial.params)
        fitness = _curve(problem.trainer(TrainSettings(**settings)), trial)
        append_line(Path(job.folder, TRIALS), Tried(settings, fitness))
        # GPSampler ignores pruned trials and would suggest them again, so it is told their last score.
        study.tell(trial, fitness[-1] if fitness else 0.0)


if __name__ == "__main__":
    main(Job.given())
