"""One training: its curve, and the state that lets it go on elsewhere. A borrowed engine does the work."""

import dataclasses
import itertools
import math
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from weakref import WeakKeyDictionary

import msgspec
import torch

from aro_datasets.errors import AroError
from aro_detector.config.settings import TrainSettings
from aro_detector.data.loading import TrainingData
from aro_detector.device.compilation import CompilingError
from aro_detector.device.lanes import DEVICE_GATE, Lane
from aro_detector.engine.detection import in_original_pixels
from aro_detector.engine.optimizer import FlatOptimizer, State
from aro_detector.engine.pool import ENGINES
from aro_detector.engine.runtime import Runtime
from aro_detector.engine.step import Engine, EngineSpec, Epoch
from aro_detector.families.architecture import Architecture
from aro_detector.families.detector import build_model
from aro_detector.training.weights import Weights, pack, unpack

_compiling_failures: WeakKeyDictionary[TrainingData, dict[tuple[Architecture, int, str], str]] = (
    WeakKeyDictionary()
)
"""Why compiling failed, by model, batch size and shape, so that later trials do not try again."""


class DivergedError(AroError, FloatingPointError):
    """The loss or the weights are no longer finite."""


class Trainer:
    """Trains one model with one set of hyperparameters.

    An epoch's randomness comes from (seed, epoch) alone, so a checkpoint needs no generator state.
    """

    def __init__(
        self, data: TrainingData, settings: TrainSettings, runtime: Runtime, start: Weights | None = None
    ) -> None:
        self._data, self.settings = data, settings
        values = settings.hyperparameters
        architecture = start.completed(settings.architecture) if start else settings.architecture
        self._model = build_model(architecture, len(data.classes), settings.seed)
        """A model on the host. It gives the first state, and names the parts of later ones."""
        self._model.fit_to(data.labels)
        if start:
            start.start(self._model, data.classes)
        on_host = dataclasses.replace(runtime, device=torch.device("cpu"))
        self.layout = FlatOptimizer(self._model, values["optimizer"], on_host)
        self._state: State = self.layout.state
        self.spec = EngineSpec(data, runtime, architecture, values["batch"], values["shape"], self.layout.fixed)
        self.curve: list[dict[str, float]] = []
        """The loss and the averaged weights' validation scores after each epoch so far."""

    @property
    def runtime(self) -> Runtime:
        """The runtime in use. It is final once a step has run, since compiling may fail."""
        return self.spec.runtime

    @contextmanager
    def engine(self) -> Iterator[tuple[Engine, Lane]]:
        """A warm engine that holds this training's state."""
        values = self.settings.hyperparameters
        images = self._data.images(values["enhance"])
        with ExitStack() as stack:
            engine, lane = self._borrow(stack)
            lane.submit(partial(engine.load, self._state, values, images)).result()
            yield engine, lane

    def _borrow(self, stack: ExitStack) -> tuple[Engine, Lane]:
        """Borrow an engine, without compiling if that fails. The self-check compiled other shapes than these."""
        runtime, failures = self.runtime, _compiling_failures.setdefault(self._data, {})
        shapes = self.spec.architecture, self.spec.batch, self.spec.shape
        if runtime.compiled and shapes in failures:
            runtime = dataclasses.replace(runtime, compiled=False, reasons=(*runtime.reasons, failures[shapes]))
            self.spec = self.spec._replace(runtime=runtime)
        try:
            return stack.enter_context(ENGINES.lend(self.spec, self.settings.hyperparameters["optimizer"]))
        except CompilingError as error:
            failures[shapes] = f"Compiling failed for this batch and image size: {error}"
        return self._borrow(stack)

    def epochs(self) -> Generator[dict[str, float], None, None]:
        """Train the epochs that are left, and yield each one's point of the curve.

        A GPU is one epoch ahead, so scoring and whatever the caller does with a point never stall it.
        """
        if len(self.curve) >= self.settings.epochs:
            return
        cancelled = threading.Event()
        with self.engine() as (engine, lane):

            def begin(number: int) -> Future[Epoch]:
                work = partial(engine.run_epoch, self.settings, number, cancelled)
                return lane.submit(work, alone=not self.runtime.packs)

            ahead = begin(len(self.curve))
            try:
                for number in itertools.count(len(self.curve) + 1):
                    epoch = ahead.result()
                    if not math.isfinite(epoch.loss):
                        raise DivergedError(f"Training diverged in epoch {number}. Lower lr.")
                    if not epoch.found.isfinite().all():
                        raise DivergedError(f"The validation outputs of epoch {number} are not finite. Lower lr.")
                    if goes_on := number < self.settings.epochs:
                        ahead = begin(number)
                    self._state = epoch.state
                    val = self._data.val.decoded
                    self.detections = in_original_pixels(epoch.found, val.sizes, val.original_sizes)
                    self.curve.append({"loss": epoch.loss, **self._data.scorer.score(self.detections)})
                    yield self.curve[-1]
                    if not goes_on:
                        return
            finally:
                cancelled.set()
                if not ahead.cancel():
                    wait([ahead])

    def set_length(self, epochs: int) -> None:
        """Change the length of a training under way. The schedules follow, from the epoch after the next."""
        self.settings = msgspec.structs.replace(self.settings, epochs=max(epochs, len(self.curve) + 1))

    def by_class(self) -> list[float | None]:
        """Each class's AP50-95 in the epoch that was last yielded."""
        return self._data.scorer.by_class(self.detections)

    def weights(self) -> Weights:
        """The averaged weights."""
        with DEVICE_GATE.together():
            self.layout.state["weights"].copy_(self._state["average"])
        tensors = {name: tensor.clone() for name, tensor in self._model.state_dict().items()}
        settings, values = self.settings, self.settings.hyperparameters
        return Weights(
            self.spec.architecture,
            self._data.classes,
            settings.imgsz,
            {each.name: values[each.name] for each in settings.architecture.family.decoding},
            tensors,
            values["enhance"],
            self._data.sample_range,
            self._data.trained_on,
            values["shape"],
        )

    def checkpoint(self) -> bytes:
        """All that `restore` needs to go on from the epoch that was last yielded."""
        return pack("checkpoint", {"state": self.stored_state(), "curve": self.curve})

    def stored_state(self) -> State:
        with DEVICE_GATE.together():
            state = {name: tensor.cpu() for name, tensor in self._state.items()}
        return self.layout.stored(state)

    def restore(self, checkpoint: bytes, name: str) -> None:
        content = unpack("checkpoint", checkpoint, name)
        self._state, self.curve = self.layout.restored(content["state"]), content["curve"]
