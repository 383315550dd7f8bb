"""Ultralytics' trainer as an objective. Each trial has a process of its own, since theirs gather memory."""

import os
import pickle
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

from aro_cluster.run.records import Hardware
from aro_cluster.run.spec import RunSpec
from aro_cluster.trainers import Assignment
from aro_cluster.trainers.base import RunObjective, StartingFile
from aro_cluster.trainers.space_edits import SpaceAndDefaults
from aro_cluster.trainers.ultralytics_process import send
from aro_cluster.trainers.ultralytics_space import training_arguments, ultralytics_space
from aro_cluster.versions import require_ultralytics
from aro_datasets.dataset.yolo_folder import CachedYolo
from aro_datasets.errors import AroError
from aro_datasets.schema import Summary
from aro_datasets.storage.cache import cache_folder
from aro_datasets.storage.store import is_remote, read_location
from aro_detector.scoring.metrics import Scorer

_LOG_TAIL = 300


class _Process:
    """Answers calls to an `ultralytics_process.Session`. It ends when this object or this process does."""

    def __init__(self, threads: int) -> None:
        require_ultralytics()
        scratch = tempfile.TemporaryDirectory(prefix="aro-ultralytics-")
        self.folder = Path(scratch.name)
        (home := cache_folder() / "ultralytics").mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "aro_cluster.trainers.ultralytics_process", scratch.name, str(threads)]
        settings = {
            "PYTHONPATH": os.pathsep.join(str(Path(each).absolute()) for each in sys.path),
            "OMP_NUM_THREADS": str(threads),
        }
        with (self.folder / "log").open("wb") as log:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=home,  # What it downloads stays for the next trial.
                env=os.environ | settings,
            )
        assert process.stdin and process.stdout
        self._requests, self._answers = process.stdin, process.stdout
        self.close = weakref.finalize(self, _end, process, scratch)

    def call(self, *request: Any) -> Any:
        try:
            send(request, self._requests)
            answer = pickle.load(self._answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            tail = (self.folder / "log").read_text(errors="replace")[-_LOG_TAIL:]
            raise AroError(f"Ultralytics' process died. Its last output: {tail}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def _end(process: "subprocess.Popen[bytes]", scratch: "tempfile.TemporaryDirectory[str]") -> None:
    process.communicate()
    scratch.cleanup()


class _UltralyticsTraining:
    def __init__(
        self, objective: "UltralyticsObjective", assignment: Assignment, checkpoint: bytes | None
    ) -> None:
        spec, self._objective = objective.spec, objective
        self._data, self._process = CachedYolo(objective.dataset), _Process(assignment.threads)
        model, start = spec.model, checkpoint or (spec.weights and objective.stored(spec.weights))
        if start:
            file = self._process.folder / ("resumed.pt" if checkpoint else Path(model).name)
            file.write_bytes(start)
            model = str(file)
        arguments = training_arguments(assignment.values, assignment.epochs, spec.imgsz, assignment.seed)
        arguments |= {"data": str(self._data.data_yaml), "resume": bool(checkpoint)}
        device = self._process.call("begin", model, arguments, assignment.gpu, _scorer(objective, "val").limits)
        self.hardware = Hardware(device, assignment.threads, "auto")

    def epochs(self) -> Generator[Mapping[str, float], None, None]:
        try:
            while epoch := self._process.call("next_epoch"):
                theirs, self._detections = epoch
                yield theirs | _scorer(self._objective, "val").score(self._detections)
        except BaseException:
            self._process.close()
            raise

    def checkpoint(self) -> bytes:
        return self._process.call("last_weights")

    weights = checkpoint

    def by_class(self) -> list[float | None]:
        return _scorer(self._objective, "val").by_class(self._detections)

    def test_scores(self) -> Mapping[str, float] | None:
        test = self._objective.manifest.summary.splits.get("test")
        if not (test and test.boxes):
            return None
        scorer = _scorer(self._objective, "test")
        return scorer.score(self._process.call("test", scorer.limits))


class UltralyticsObjective(RunObjective):
    @staticmethod
    def space(spec: RunSpec, summary: Summary | None) -> SpaceAndDefaults:
        return ultralytics_space(spec, summary)

    @staticmethod
    def starting_file(spec: RunSpec) -> StartingFile | None:
        """None for an architecture that comes with Ultralytics. Its pretrained weights are downloaded here."""
        model = Path(spec.model).expanduser()
        if model.suffix not in (".pt", ".yaml", ".yml"):
            raise AroError(
                f"--model must be an Ultralytics .yaml or .pt, such as yolo11n.yaml, not {spec.model!r}."
            )
        require_ultralytics()
        if is_remote(spec.model):
            return StartingFile(read_location(spec.model), model.suffix, model.name)
        if model.is_file():
            return StartingFile(model.read_bytes(), model.suffix, model.name)
        data = _Process(1).call("find", spec.model)
        return StartingFile(data, model.suffix, model.name) if data else None

    def check(self, gpu: bool = False) -> None:
        require_ultralytics()
        if gpu:
            _Process(1).call("require_gpu")  # Not here, where CUDA would keep its memory.

    def start(self, assignment: Assignment, checkpoint: bytes | None) -> _UltralyticsTraining:
        return _UltralyticsTraining(self, assignment, checkpoint)


_scorers: dict[tuple[str, str], Scorer] = {}


def _scorer(objective: RunObjective, split: str) -> Scorer:
    summary = objective.manifest.summary
    if (key := (summary.fingerprint, split)) not in _scorers:
        _scorers[key] = Scorer(
            [each.annotation for each in objective.dataset.samples(split)], len(summary.classes)
        )
    return _scorers[key]
