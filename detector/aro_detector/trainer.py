"""One training: the step, the epoch, and the state that lets it go on elsewhere."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from aro_datasets.errors import AroError
from aro_detector.augment import Augmenter, plan_epoch
from aro_detector.data import TrainingData
from aro_detector.inference import detect
from aro_detector.loss import DetectionLoss
from aro_detector.models import build_model
from aro_detector.optimizer import FlatOptimizer
from aro_detector.runtime import Runtime
from aro_detector.settings import TrainSettings
from aro_detector.weights import Weights, pack, unpack


class DivergedError(AroError, FloatingPointError):
    """The loss or the weights are no longer finite."""


def learning_rate_share(progress: Tensor, warmup: Tensor, final: Tensor) -> Tensor:
    """Rises linearly to 1 over the warm-up, then falls linearly to `final`."""
    falling = 1 - (1 - final) * (progress - warmup) / (1 - warmup).clamp(min=1e-6)
    return torch.where(progress < warmup, progress / warmup.clamp(min=1e-6), falling)


class Trainer:
    """An epoch's randomness comes from (seed, epoch) alone, so a checkpoint needs no generator state."""

    def __init__(
        self, data: TrainingData, settings: TrainSettings, runtime: Runtime, start: Weights | None = None
    ) -> None:
        self._data, self._settings, self._runtime = data, settings, runtime
        device, values = runtime.device, settings.hyperparameters
        model = build_model(settings.model, len(data.classes), settings.seed)
        model.anchors.copy_(data.anchors)
        if start:
            start.refuse_other_model(settings.model)
            start.start(model, data.classes)
        self.model = model.to(device)
        self.optimizer = FlatOptimizer(self.model, values["optimizer"], runtime)
        self.hyper = {
            name: torch.tensor(value, device=device) for name, value in values.items() if isinstance(value, float)
        }
        self._augment = Augmenter(data.train, values["batch"])
        self._loss = DetectionLoss(self.model.anchors, settings.imgsz)
        self._generator = torch.Generator(device if device.type == "cuda" else "cpu")
        self.curve: list[dict[str, float]] = []
        """The loss and the averaged weights' validation scores after each epoch so far."""

    def step(self, picks: Tensor, draws: Tensor, progress: Tensor) -> Tensor:
        """Train on one batch. Shapes never change, and nothing here waits for the device."""
        hyper = self.hyper
        batch = self._augment(picks, draws, hyper, progress)
        drop_rate = hyper["dropblock"] * progress if "dropblock" in hyper else None
        with self._runtime.autocast():
            main, auxiliary = self.model.training_outputs(batch.images, drop_rate, self._generator)
        candidates = self._loss.candidates(batch, hyper["anchor_ratio"])
        loss = self._loss(main, batch, candidates, hyper)
        if auxiliary is not None:
            loss = loss + hyper["aux_gain"] * self._loss(auxiliary, batch, candidates, hyper)
        self.optimizer.step(
            loss, hyper["lr"] * learning_rate_share(progress, hyper["warmup"], hyper["final_lr"]), hyper
        )
        return loss.detach()

    def epochs(self) -> Iterator[dict[str, float]]:
        """Train the epochs that are left, and yield each one's point of the curve."""
        while len(self.curve) < self._settings.epochs:
            loss = self._train_epoch(len(self.curve))
            if not (math.isfinite(loss) and self.optimizer.state["weights"].isfinite().all()):
                raise DivergedError(
                    f"Training diverged in epoch {len(self.curve) + 1} (loss {loss:.3g}). Lower lr."
                )
            self.curve.append({"loss": loss, **self._validate()})
            yield self.curve[-1]

    def weights(self) -> Weights:
        """The averaged weights."""
        with self._averaged():
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in self.model.state_dict().items()}
        settings = self._settings
        return Weights(
            settings.model, self._data.classes, settings.imgsz, settings.hyperparameters["nms_iou"], tensors
        )

    def checkpoint(self) -> bytes:
        return pack("checkpoint", {"state": self.optimizer.state, "curve": self.curve})

    def restore(self, checkpoint: bytes, name: str) -> None:
        content = unpack("checkpoint", checkpoint, name)
        for key, tensor in self.optimizer.state.items():
            tensor.copy_(content["state"][key])
        self.curve = content["curve"]

    def _train_epoch(self, epoch: int) -> float:
        settings, device = self._settings, self._runtime.device
        rng = np.random.default_rng([settings.seed, epoch])
        picks, draws = plan_epoch(rng, len(self._data.train), settings.hyperparameters["batch"])
        self._generator.manual_seed(int(rng.integers(2**63)))
        progress = (epoch + (torch.arange(len(picks)) + 0.5) / len(picks)) / settings.epochs
        steps = zip(picks.to(device), draws.to(device), progress.to(device), strict=True)
        return torch.stack([self.step(*inputs) for inputs in steps]).mean().item()

    def _validate(self) -> dict[str, float]:
        with self._averaged():
            model = self.model.fused()
        return self._data.scorer.score(detect(model, self._data.val, self._settings.hyperparameters["nms_iou"]))

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        state = self.optimizer.state
        live = state["weights"].clone()
        state["weights"].copy_(state["average"])
        try:
            yield
        finally:
            state["weights"].copy_(live)
