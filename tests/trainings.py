"""Tiny trainings for the detector's tests."""

import hashlib

import torch

from aro_detector.config.settings import TrainSettings
from aro_detector.engine.runtime import Runtime
from aro_detector.training.trainer import Trainer

CPU = Runtime(torch.device("cpu"), 1, "fp32")


def trainer(
    data, runtime=CPU, model="wbi-yolosf-n", epochs=1, seed=0, start=None, without=(), backbone=None, **values
):
    settings = TrainSettings(
        model=model,
        without=without,
        backbone=backbone,
        recipe="paper",
        epochs=epochs,
        imgsz=data.imgsz,
        seed=seed,
        hyperparameters={"batch": 4} | values,
    )
    return Trainer(data, settings, runtime, start)


def outcome(training):
    """The curve, and a digest of the weights."""
    list(training.epochs())
    tensors = training.weights().tensors.values()
    return training.curve, hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest()
