"""The step and the validation of one model at one batch size, built once and used by trial after trial.

Everything that differs between trials or steps is a tensor, which is overwritten in place.
"""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aro_detector.config.hyperparameters import hyperparameters_of
from aro_detector.config.settings import TrainSettings
from aro_detector.data.augment import DRAWS, TILES, Augmenter
from aro_detector.data.copy_paste import PASTES
from aro_detector.data.loading import Images, TrainingData
from aro_detector.device.compilation import compile_now, compiled
from aro_detector.device.lanes import Lane
from aro_detector.engine.detection import SplitDetector
from aro_detector.engine.optimizer import FlatOptimizer, State
from aro_detector.engine.runtime import Runtime
from aro_detector.families.architecture import Architecture
from aro_detector.families.detector import Detector, build_model
from aro_detector.families.hyperparameter import Value


class EngineSpec(NamedTuple):
    """What an engine is built for."""

    data: TrainingData
    runtime: Runtime
    architecture: Architecture
    batch: int
    shape: str
    fixed: State
    """The model's tensors that training leaves alone, on the host."""

    def matches(self, other: "EngineSpec") -> bool:
        """Whether one engine serves both."""
        return self[:-1] == other[:-1] and all(map(torch.equal, self.fixed.values(), other.fixed.values()))


class Epoch(NamedTuple):
    loss: float
    """NaN also when the weights are no longer finite."""
    found: Tensor
    """The averaged weights' detections on the validation images."""
    state: State
    """A copy, which later epochs leave alone."""


def learning_rate_share(progress: Tensor, warmup: Tensor, final: Tensor) -> Tensor:
    """The share of the peak rate. It rises linearly to 1 over the warm-up, then falls linearly to `final`."""
    falling = 1 - (1 - final) * (progress - warmup) / (1 - warmup).clamp(min=1e-6)
    return torch.where(progress < warmup, progress / warmup.clamp(min=1e-6), falling)


class Engine:
    """Trains and validates one model on the device.

    Its methods run in its lane: `__init__` and `prepare` alone, the others beside other lanes.
    """

    def __init__(self, spec: EngineSpec, lane: Lane) -> None:
        self.spec, self._lane = spec, lane
        data, runtime, batch = spec.data, spec.runtime, spec.batch
        device = runtime.device
        model = build_model(spec.architecture, len(data.classes))
        model.load_state_dict(spec.fixed, strict=False)
        self.model = model.to(device)
        self._optimizer = FlatOptimizer(self.model, "adamw", runtime)
        declared = hyperparameters_of(spec.architecture).values()
        self._hyper = {
            each.name: torch.tensor(each.default, device=device) for each in declared if not each.choices
        }
        self._augment = Augmenter(data.labels, data.train, batch, spec.shape)
        self._loss = self.model.training_loss(data.labels, self._augment.size, runtime.autocast)
        self._rows = torch.zeros(batch, TILES, dtype=torch.int64, device=device)
        self._pastes = torch.zeros(batch, PASTES, 2, dtype=torch.int64, device=device)
        self._draws = torch.zeros(batch, DRAWS, device=device)
        self._progress, self._loss_sum = (torch.zeros((), device=device) for _ in range(2))
        self._batch_loss = compiled(self.batch_loss) if runtime.compiled else self.batch_loss
        self._steps: dict[str, Callable[[], None]] = {}
        self._detector: SplitDetector | None = None

    def batch_loss(self) -> Tensor:
        """Augment the current batch, and run the network and its loss on it."""
        batch = self._augment(self._rows, self._pastes, self._draws, self._hyper, self._progress)
        return self._loss(batch, self._hyper, self._progress)

    def step(self) -> None:
        """Train on one batch. Unless the family's loss does, nothing here waits for the device."""
        hyper = self._hyper
        loss = self._batch_loss()
        share = learning_rate_share(self._progress, hyper["warmup"], hyper["final_lr"])
        self._optimizer.step(loss, hyper["lr"] * share, hyper)
        self._loss_sum.add_(loss.detach())

    def is_prepared(self, rule: str) -> bool:
        return rule in self._steps

    def prepare(self, rule: str) -> None:
        """Capture the step for an update rule. This spoils the state."""
        self._optimizer.use_rule(rule)
        runtime = self.spec.runtime
        if runtime.compiled:
            compile_now(self.step)
        if self._detector is None:
            self._detector = SplitDetector(
                self._averaged_model,
                self._hyper,
                self.spec.data.val,
                self._lane,
                shape=self.spec.shape,
                half=runtime.validates_in_fp16,
                graphs=runtime.graphs,
            )
        self._steps[rule] = self._lane.captured(self.step) if runtime.graphs else self.step

    def load(self, state: State, values: Mapping[str, Value], images: Images) -> None:
        """Take on a trial's state, hyperparameters and images. Nothing of the last trial is left."""
        self._optimizer.use_rule(str(values["optimizer"]))
        self._optimizer.load(state)
        self._images = images
        for name, tensor in self._hyper.items():
            tensor.fill_(float(values[name]))

    def run_epoch(self, settings: TrainSettings, number: int, cancelled: threading.Event) -> Epoch:
        """Train an epoch and validate the averaged weights."""
        assert self._detector is not None
        loss = self.train(settings, number, cancelled)
        state = {name: tensor.clone() for name, tensor in self._optimizer.state.items()}
        found = self._detector(self._images.val)
        return Epoch(torch.where(state["weights"].isfinite().all(), loss, torch.nan).item(), found, state)

    def train(
        self, settings: TrainSettings, number: int, cancelled: threading.Event, blocks: int | None = None
    ) -> Tensor:
        """Train an epoch, or its first `blocks`, and return the mean loss.

        Its randomness is (seed, number) alone.
        """
        plan = self._augment.plan(np.random.default_rng([settings.seed, number]))
        progress = (number + (torch.arange(len(plan.rows)) + 0.5) / len(plan.rows)) / settings.epochs
        device = self.spec.runtime.device
        inputs = zip(*(each.to(device) for each in (plan.rows, plan.pastes, plan.draws, progress)), strict=True)
        targets = self._rows, self._pastes, self._draws, self._progress
        step, taken = self._steps[settings.hyperparameters["optimizer"]], 0
        self._loss_sum.zero_()
        for steps in self._augment.load_blocks(self._images.train, plan.blocks[:blocks], self._lane):
            for _ in range(steps):
                if cancelled.is_set():
                    raise CancelledError
                for target, source in zip(targets, next(inputs), strict=True):
                    target.copy_(source)
                step()
            taken += steps
        return self._loss_sum / taken

    def _averaged_model(self) -> Detector:
        with self._optimizer.averaged():
            return self.model.fused()
