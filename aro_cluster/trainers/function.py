"""The trainer that calls a user's own function."""

import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, SupportsFloat

import msgspec

from aro_cluster.run.records import Hardware
from aro_cluster.run.spec import RunSpec
from aro_cluster.trainers import Assignment, RunTrainer, Values, user_code
from aro_cluster.trainers.space import SpaceAndDefaults, read_space
from aro_datasets.dataset.yolo_folder import CachedYolo
from aro_datasets.errors import AroError
from aro_datasets.schema import Summary
from aro_datasets.storage.cache import CacheEntry

_ONE_EACH = "Yield once for each epoch in range(trial.first_epoch, trial.epochs), or return one result."

_code_in_use: list[object] = []
"""Leases on the cached archives, held for as long as this process may import from them."""


class Trial:
    """The second argument of a training function. docs/trainers.md describes it."""

    def __init__(self, trainer: RunTrainer, assignment: Assignment, checkpoint: bytes | None) -> None:
        self._trainer = trainer
        self.number, self.seed, self.threads = assignment.trial, assignment.seed, assignment.threads
        settings = trainer.settings(trainer.spec, assignment.values)
        self.epochs, self.imgsz, self.model = assignment.epochs, settings.imgsz, settings.model
        self.first_epoch: int
        self.state: bytes | None
        self.first_epoch, self.state = msgspec.msgpack.decode(checkpoint) if checkpoint else (0, None)
        self.saved: bytes | None = None

    def save(self, state: bytes) -> None:
        """Keeps all that it takes to go on after this epoch. Call it before yielding the epoch's score."""
        self.saved = bytes(state)

    @property
    def data(self) -> Path:
        """The data.yaml of the search's dataset, as a YOLO folder on this machine."""
        return self._yolo.data_yaml

    @cached_property
    def _yolo(self) -> CachedYolo:
        if not self._trainer.manifest.shards:
            raise AroError("The function asked for trial.data, and the search was given no --data.")
        return CachedYolo(self._trainer.dataset)


class _FunctionTraining:
    def __init__(self, function: Callable[..., Any], values: dict[str, Any], trial: Trial, gpu: bool) -> None:
        self._function, self._values, self._trial, self.on_gpu = function, values, trial, gpu
        self._epoch = trial.first_epoch
        self.hardware = Hardware("gpu" if gpu else "cpu", trial.threads, "auto")

    def epochs(self) -> Generator[Mapping[str, float], None, None]:
        trial = self._trial
        with ExitStack() as stack:
            try:
                results = self._function(self._values, trial)
                if not isinstance(results, Iterator):
                    trial.saved = None  # Its one result is final, so there is nothing to go on from.
                    yield self._scored(results)
                    return
                if isinstance(results, Generator):
                    stack.enter_context(closing(results))
                for report in results:
                    if self._epoch == trial.epochs:
                        raise AroError(f"The function yielded more than {trial.epochs} results. {_ONE_EACH}")
                    yield self._scored(report)
                    trial.saved = None
            except SystemExit as error:  # Tune would take it for its own.
                if error.code or self._epoch < trial.epochs:
                    raise AroError(f"The function called sys.exit({error.code!r}).") from error
        if self._epoch < trial.epochs:
            raise AroError(f"The function yielded {self._epoch} of {trial.epochs} results. {_ONE_EACH}")

    def _scored(self, report: object) -> dict[str, float]:
        _check_torch(self.on_gpu)  # It may have imported torch only now.
        self._epoch += 1
        return _metrics(report)

    def checkpoint(self) -> bytes | None:
        return None if self._trial.saved is None else msgspec.msgpack.encode((self._epoch, self._trial.saved))

    def by_class(self) -> list[float | None]:
        return []

    def weights(self) -> None:
        return None

    def test_scores(self) -> None:
        return None


class FunctionTrainer(RunTrainer):
    """Calls the function that the spec names as MODULE:FUNCTION, from the run's copy of its code."""

    trial_options = ()  # The names in its space are the user's, and may mean anything.
    needs_data = uses_our_scorer = False
    needs_workspace = True
    timed_epochs = 1  # It may be slow.

    @staticmethod
    def merged(written: dict[str, Any], file: Path | None, flags: Values, former: bool) -> dict[str, Any]:
        return {"model": "", **written, **flags}

    @staticmethod
    def space(spec: RunSpec, summary: Summary | None) -> SpaceAndDefaults:
        return read_space(spec.space)

    @staticmethod
    def source_code(spec: RunSpec) -> bytes:
        return user_code.archive_of(spec.trainer)

    def check(self, gpu: bool = False) -> None:
        self._function()
        _check_torch(gpu)

    def start(self, assignment: Assignment, checkpoint: bytes | None) -> _FunctionTraining:
        self.check(assignment.gpu)
        trial = Trial(self, assignment, checkpoint)
        return _FunctionTraining(self._function(), dict(assignment.values), trial, assignment.gpu)

    def _function(self) -> Callable[..., Any]:
        assert self.code
        entry = CacheEntry(PurePosixPath(self.code).name)
        if str(entry.path) not in sys.path:
            with entry.lock:
                _code_in_use.append(entry.lease())
        self.stored(self.code)
        return user_code.load(self.spec.trainer, str(entry.path))


def _check_torch(gpu: bool) -> None:
    if gpu and "torch" in sys.modules:  # A function may use the GPU through another library.
        from aro_detector.device.gpu import require_gpu

        require_gpu()


def _metrics(report: object) -> dict[str, float]:
    given = report if isinstance(report, Mapping) else {"fitness": report}
    metrics = {str(name): float(value) for name, value in given.items() if isinstance(value, SupportsFloat)}
    if "fitness" not in metrics and not {"map50", "map50_95"} <= set(metrics):
        raise AroError(
            f"The function must yield or return a number, or a dict with `fitness` or with `map50` and "
            f"`map50_95`. It gave {report!r}."
        )
    return metrics
