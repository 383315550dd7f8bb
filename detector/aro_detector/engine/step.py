"""The step and the validation of one model at one batch size, built once and used by trial after trial.

Everything that differs between trials or steps is a tensor, which is overwritten in place.
"""

import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aro_detector.config.hyperparameters import hyperparameters_of
from aro_detector.config.settings import TrainSettings
from aro_detector.data.augment import DRAWS, TILES, Augmenter, Plan, is_composing
from aro_detector.data.batch import Batch
from aro_detector.data.copy_paste import PASTES
from aro_detector.data.loading import Images, TrainingData
from aro_detector.data.views import view_of
from aro_detector.device.compilation import compile_now, compiled
from aro_detector.device.lanes import Lane
from aro_detector.engine.detection import SplitDetector
from aro_detector.engine.kept_features import Features, KeptFeatures
from aro_detector.engine.optimizer import FlatOptimizer, State
from aro_detector.engine.runtime import Runtime
from aro_detector.families.architecture import FROZEN, Architecture
from aro_detector.families.detector import Detector, build_model
from aro_detector.families.hyperparameter import Value

Inputs = Sequence[Tensor]
"""A step's rows, pastes and draws, and the progress of the training and of its samples."""
Blocks = Generator[Iterator[tuple[Inputs, Features]], None, None]
"""Takes up each block of images in turn, and yields its steps."""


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
        self._progress, self._loss_sum = torch.zeros(2, device=device), torch.zeros((), device=device)
        # A GPU computes them faster than they could be sent to it.
        self._keeps_features = FROZEN in spec.architecture.parts and device.type == "cpu" and not runtime.graphs
        self._kept = KeptFeatures[tuple[int, int, int]]()
        self._features: Features = []
        self._batch_loss = compiled(self.batch_loss) if runtime.compiled else self.batch_loss
        self._steps: dict[str, Callable[[], None]] = {}
        self._detector: SplitDetector | None = None

    def _batch(self) -> Batch:
        return self._augment(self._rows, self._pastes, self._draws, self._hyper, self._progress[1])

    def batch_loss(self) -> Tensor:
        """Augment the current batch, and run the network and its loss on it."""
        return self._loss(self._batch()._replace(features=self._features), self._hyper, self._progress[0])

    def step(self) -> None:
        """Train on one batch. Unless the family's loss does, nothing here waits for the device."""
        hyper = self._hyper
        loss = self._batch_loss()
        share = learning_rate_share(self._progress[0], hyper["warmup"], hyper["final_lr"])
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
                keeps_features=self._keeps_features,
            )
        self._steps[rule] = self._lane.captured(self.step) if runtime.graphs else self.step

    def load(self, state: State, values: Mapping[str, Value], images: Images) -> None:
        """Take on a trial's state, hyperparameters and images. Nothing of the last trial is left."""
        self._optimizer.use_rule(str(values["optimizer"]))
        self._optimizer.load(state)
        self._images = images
        self._kept = KeptFeatures()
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
        values, taken = settings.hyperparameters, 0
        reuse = values.get("reuse", 1) if self._keeps_features else 1
        steps = self._steps_of_view(settings, number, reuse) if reuse > 1 else self._new_steps(settings, number)
        step = self._steps[values["optimizer"]]
        self._loss_sum.zero_()
        with closing(steps):
            for block in islice(steps, blocks):
                for inputs, self._features in block:
                    if cancelled.is_set():
                        raise CancelledError
                    self._take(inputs)
                    step()
                    taken += 1
        return self._loss_sum / taken

    def _take(self, inputs: Inputs) -> None:
        for target, source in zip((self._rows, self._pastes, self._draws, self._progress), inputs, strict=True):
            target.copy_(source)

    def _plan(self, settings: TrainSettings, epoch: int, view: int) -> tuple[Plan, Tensor]:
        """A view's choices, and for each step of the epoch the progress of the training and of its samples."""
        plan = self._augment.plan(np.random.default_rng([settings.seed, view]))
        progress = (epoch + (torch.arange(len(plan.rows)) + 0.5) / len(plan.rows)) / settings.epochs
        return plan, progress[:, None].repeat(1, 2)

    def _new_steps(self, settings: TrainSettings, epoch: int) -> Blocks:
        plan, progress = self._plan(settings, epoch, epoch)
        inputs = zip(*(each.to(self.spec.runtime.device) for each in (*plan[1:], progress)), strict=True)
        for steps in self._augment.load_blocks(self._images.train, plan.blocks, self._lane):
            yield ((each, []) for each in islice(inputs, steps))

    def _steps_of_view(self, settings: TrainSettings, epoch: int, reuse: int) -> Blocks:
        """Samples that other epochs show too, dealt into new batches."""
        view, rng = view_of(epoch, reuse, settings.epochs), np.random.default_rng([settings.seed, epoch, 1])
        self._kept.keep_only(lambda key: key[0] >= view.oldest)
        plan, progress = self._plan(settings, epoch, view.number)
        progress[:, 1] = view.progress
        start, dtype = 0, self.spec.runtime.dtype
        # A change of the training's length may move a view to the other side of `mosaic_off`.
        composed = int(is_composing(progress[0, 1], torch.tensor(settings.hyperparameters["mosaic_off"])))
        for number, steps in enumerate(self._augment.load_blocks(self._images.train, plan.blocks, self._lane)):
            *choices, own_progress = inputs = [each[start : start + steps] for each in (*plan[1:], progress)]
            # Always from the plan's own batches, so that a resumed training computes the very same.
            features = self._kept.get((view.number, number, composed), partial(self._frozen_features, inputs))
            batches = torch.from_numpy(rng.permutation(steps * self.spec.batch)).view(steps, -1)
            yield (
                (
                    [*(each.flatten(0, 1)[batch] for each in choices), at],
                    [each[batch].to(dtype) for each in features],
                )
                for batch, at in zip(batches, own_progress, strict=True)
            )
            start += steps

    @torch.no_grad()
    def _frozen_features(self, steps: Sequence[Tensor]) -> Features:
        """In bf16, so that twice as many can be kept."""
        found = []
        for inputs in zip(*steps, strict=True):
            self._take(inputs)
            images = self._batch().images
            with self.spec.runtime.autocast():
                found.append([each.bfloat16() for each in self.model.frozen_features(images)])
        return [torch.cat(each) for each in zip(*found, strict=True)]

    def _averaged_model(self) -> Detector:
        with self._optimizer.averaged():
            return self.model.fused()
