"""The program of the self-check's process: short trainings on generated images."""

import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.host.machine import cores
from aro_datasets.schema import Dataset
from aro_datasets.synthetic import generate
from aro_detector.config.hyperparameters import hyperparameters_of
from aro_detector.config.settings import MOST_EPOCHS, TrainSettings, options_of
from aro_detector.data.loading import TrainingData
from aro_detector.device.memory import as_memory_error
from aro_detector.engine.optimizer import State
from aro_detector.engine.runtime import Runtime, configure_torch
from aro_detector.families.architecture import Architecture
from aro_detector.families.detector import build_model
from aro_detector.training.self_check.messages import Figures, Probe
from aro_detector.training.self_check.process import serve
from aro_detector.training.trainer import Trainer
from aro_detector.training.weights import Weights

_IMGSZ, _BATCH, _STEPS = 128, 8, 3
_CHECKED: dict[str, object] = {"batch": _BATCH, "lr": 1e-5, "copy_paste": 0.5, "degrees": 10.0}
"""At a usual learning rate, rounding would send the trainings apart within a few steps."""
_NORM_GAIN, _NORM_BIAS = 0.5, 1.0
"""They keep activations off their bends. At a usual start, bf16's rounding alone changes the gradient by 80%."""
_OTHER: dict[str, object] = {"batch": _BATCH, "optimizer": "sgd", "mosaic": 0.0}


class Prober:
    def __init__(self, dataset: Dataset) -> None:
        self._data = cache(lambda device: TrainingData(dataset, _IMGSZ, torch.device(device)))
        self._start = cache(lambda architecture: _settled_weights(architecture, self._data("cpu")))

    @as_memory_error()
    def run(self, probe: Probe) -> Figures:
        checked = self._trainer(probe, _CHECKED | _decoding_values(probe.architecture))
        before = checked.stored_state()
        other = _other_values(probe.architecture)
        if probe.packed:
            with _training_beside(self._trainer(probe, other, seed=1, epochs=MOST_EPOCHS)):
                list(checked.epochs())
        else:
            if probe.mode.graphs or probe.mode.compiled:
                # As in a search, the engine has served another trial, whose values it must not have kept.
                list(self._trainer(probe, other, seed=1).epochs())
            list(checked.epochs())
        if (runtime := checked.runtime).compiled != probe.mode.compiled:
            raise RuntimeError(runtime.reasons[-1])
        return _figures(checked, before)

    def _trainer(self, probe: Probe, values: dict[str, object], seed: int = 0, epochs: int = 1) -> Trainer:
        data, mode, architecture = self._data(probe.device), probe.mode, probe.architecture
        settings = TrainSettings(
            **options_of(architecture),
            recipe="paper",
            epochs=epochs,
            imgsz=_IMGSZ,
            seed=seed,
            hyperparameters=values,
        )
        runtime = Runtime(data.train.device, torch.get_num_threads(), mode.precision, mode.compiled, mode.graphs)
        return Trainer(data, settings, runtime, self._start(architecture))


def _decoding_values(architecture: Architecture) -> dict[str, object]:
    """The middle of each range, where none is switched off."""
    return {each.name: sum(each.range) / 2 for each in architecture.family.decoding}


def _other_values(architecture: Architecture) -> dict[str, object]:
    """Hyperparameters that differ from the checked training's, the family's own among them."""
    family, declared = architecture.family, hyperparameters_of(architecture)
    own = (each for each in (*family.hyperparameters, *family.decoding) if each.name in declared)
    return {each.name: each.range[0] for each in own if not each.choices} | _OTHER


def _figures(trainer: Trainer, before: State) -> Figures:
    after, lengths = trainer.stored_state(), trainer.layout.decayed_lengths
    moved, trained = after["weights"] - before["weights"], len(after["momentum"])
    # Each layer counts the same, or the head's large gradient would hide a wrong one below it.
    layers = after["momentum"][: sum(lengths)].double().split(lengths)
    gradients = [F.normalize(each, dim=0, eps=1e-30) for each in layers]
    figures = {
        "loss": torch.tensor([trainer.curve[0]["loss"]]),
        "gradient": torch.cat(gradients),
        **{f"gradient in layer {number}": each for number, each in enumerate(gradients)},
        "gains' and biases' gradient": after["momentum"][sum(lengths) :],
        "gradient's size": after["momentum"].norm()[None],
        "update's size": moved[:trained].norm()[None],
        "update's direction": F.cosine_similarity(moved[:trained], after["momentum"], 0, 1e-30)[None],
        "norm statistics": after["weights"][trained:],
    }
    # Near ties change which boxes survive, so only their distributions can be compared.
    scores, boxes = _quantiles(trainer.detections[:, 5]), _quantiles(trainer.detections[:, 1:5])
    present = {name: each.double().numpy() for name, each in figures.items() if each.numel()}
    return present | {"scores": scores, "boxes": boxes}


@contextmanager
def _training_beside(neighbour: Trainer) -> Iterator[None]:
    done = threading.Event()
    with closing(neighbour.epochs()) as epochs, ThreadPoolExecutor(1) as pool:
        next(epochs)
        running = pool.submit(lambda: any(done.is_set() for _ in epochs))
        try:
            yield
        finally:
            done.set()
        running.result()


def _settled_weights(architecture: Architecture, data: TrainingData) -> Weights:
    """Random weights whose validation depends on the images, as a trained model's does."""
    model = build_model(architecture, len(data.classes))
    model.fit_to(data.labels)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d | nn.GroupNorm):
                module.weight.fill_(_NORM_GAIN)
                module.bias.fill_(_NORM_BIAS)
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1
        for name, parameter in model.named_parameters():
            if name.endswith(".gamma"):  # timm starts a layer's scale so low that fp16 would lose its gradient.
                parameter.fill_(_NORM_GAIN)
        model(torch.tensor(data.val.decoded.mapped()).permute(0, 3, 1, 2) / 255)
    return Weights(architecture, data.classes, _IMGSZ, {}, model.state_dict())


def _quantiles(values: np.ndarray) -> np.ndarray:
    return np.quantile(values, np.linspace(0, 0.99, 100), 0) if len(values) else np.empty(0)


def main(scratch: Path) -> None:
    # Trials may be running on the other cores. Compiled code stays in the node's cache, and the images do not.
    configure_torch(torch.device("cpu"), max(1, min(cores() // 2, 8)))
    os.environ["ARO_CACHE_DIR"] = str(scratch / "cache")
    os.environ.pop("ARO_IMAGE_MEMORY", None)
    generate(scratch / "images", train=_STEPS * _BATCH, val=_BATCH, size=_IMGSZ)
    serve(Prober(open_dataset(str(scratch / "images"))).run)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
