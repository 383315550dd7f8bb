"""The trainer that runs Ultralytics. Each trial has a process of its own, since their trainings leak memory."""

import math
import os
import pickle
import shlex
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from aro_cluster.run.records import Hardware, TrialEnded
from aro_cluster.run.replay import Run
from aro_cluster.run.spec import RunSpec
from aro_cluster.trainers import Assignment, RunTrainer, StartingFile, Values
from aro_cluster.trainers.space import SpaceAndDefaults
from aro_cluster.trainers.ultralytics_models import (
    ARCHIVE_SUFFIX,
    DEFAULT_MODELS,
    Model,
    archive_of,
    file_in,
    flops_in,
    models_of,
    with_models,
)
from aro_cluster.trainers.ultralytics_process import send
from aro_cluster.trainers.ultralytics_space import loaders, training_arguments, ultralytics_space
from aro_cluster.versions import require_ultralytics
from aro_datasets.dataset.yolo_folder import CachedYolo
from aro_datasets.errors import AroError
from aro_datasets.schema import Summary
from aro_datasets.storage.cache import cache_folder, fetch
from aro_datasets.storage.outputs import OutputFolder
from aro_datasets.storage.store import is_remote, open_store, read_location
from aro_datasets.text import to_yaml
from aro_detector.scoring.metrics import Scorer

_LOG_TAIL = 300
_COST_POWER = 0.5
"""Time grows more slowly than arithmetic, since loading images and launching kernels do not grow at all."""


class _Process:
    """A process that answers calls to an `ultralytics_process.Session`. It ends with this object."""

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
    def __init__(self, trainer: "UltralyticsTrainer", assignment: Assignment, checkpoint: bytes | None) -> None:
        settings, self._trainer = trainer.settings(trainer.spec, assignment.values), trainer
        self._data, self._process = CachedYolo(trainer.dataset), _Process(assignment.threads)
        model = settings.model
        if start := checkpoint or trainer.model_file(model, trainer.stored):
            file = self._process.folder / ("resumed.pt" if checkpoint else Path(model).name)
            file.write_bytes(start)
            model = str(file)
        values = trainer.hyperparameters(assignment.values)
        arguments = training_arguments(values, assignment.epochs, settings.imgsz, assignment.seed)
        arguments |= {"data": str(self._data.data_yaml), "resume": bool(checkpoint)}
        limits = _scorer(trainer, "val").limits
        device, self.on_gpu = self._process.call("begin", model, arguments, assignment.gpu, limits)
        self.hardware = Hardware(device, assignment.threads, "auto")

    def epochs(self) -> Generator[Mapping[str, float], None, None]:
        try:
            while epoch := self._process.call("next_epoch"):
                theirs, self._detections = epoch
                yield theirs | _scorer(self._trainer, "val").score(self._detections)
        except BaseException:
            self._process.close()
            raise

    def checkpoint(self) -> bytes:
        return self._process.call("last_weights")

    weights = checkpoint

    def by_class(self) -> list[float | None]:
        return _scorer(self._trainer, "val").by_class(self._detections)

    def test_scores(self) -> Mapping[str, float] | None:
        test = self._trainer.manifest.summary.splits.get("test")
        if not (test and test.boxes):
            return None
        scorer = _scorer(self._trainer, "test")
        return scorer.score(self._process.call("test", scorer.limits))


class UltralyticsTrainer(RunTrainer):
    """Trains Ultralytics' models with their trainer, and scores the detections with our scorer."""

    export_format = "ultralytics"

    @staticmethod
    def merged(written: dict[str, Any], file: Path | None, flags: Values, former: bool) -> dict[str, Any]:
        return with_models(written, file, flags, former)

    @staticmethod
    def space(spec: RunSpec, summary: Summary | None) -> SpaceAndDefaults:
        return ultralytics_space(spec, summary)

    @staticmethod
    def starting_file(spec: RunSpec) -> StartingFile | None:
        """The model's file, or an archive of all the models. Only the driver downloads."""
        names, first = models_of(spec), Path(spec.options["model"])
        for name in names:
            if Path(name).suffix not in (".pt", ".yaml", ".yml"):
                raise AroError(
                    f"--model must be an Ultralytics .yaml or .pt, such as {DEFAULT_MODELS[0]}, not {name!r}."
                )
        require_ultralytics()
        if len(names) == 1:
            data = _users_file(names[0]) or _Process(1).call("find", names[0])
            return StartingFile(data, first.suffix, first.name) if data else None
        process, models = _Process(1), {}
        for name in names:
            if data := _users_file(name) or process.call("find", name):
                (process.folder / Path(name).name).write_bytes(data)
            place = str(process.folder / Path(name).name) if data else name
            models[Path(name).name] = Model(data, process.call("flops", place))
        return StartingFile(archive_of(models), ARCHIVE_SUFFIX, first.name)

    @staticmethod
    def with_kept_download(spec: RunSpec, run: Run) -> RunSpec | None:
        kept, names = spec.with_options(weights=run.spec.options.get("weights")), models_of(spec)
        if tuple(names) == DEFAULT_MODELS and "model" not in run.spec.space:
            # The same command meant one model when this run began.
            others = {name: entry for name, entry in spec.space.items() if name != "model"}
            return msgspec.structs.replace(kept, space=others)
        are_named = all(Path(each).name == each and not Path(each).is_file() for each in names)
        return kept if are_named and any(each.endswith(".pt") for each in names) else None

    def model_file(self, model: str, read: Callable[[str], bytes]) -> bytes | None:
        """The run's copy of the model's file, if it has one."""
        if not (key := self.spec.options.get("weights")):
            return None
        if key.endswith(ARCHIVE_SUFFIX):
            return file_in(read(key), model)
        return read(key) if model == self.spec.options["model"] else None

    def cost(self, values: Values, epochs: int) -> int:
        first, model = self.spec.options["model"], self.settings(self.spec, values).model
        if model == first or "model" not in self.spec.space:
            return epochs
        flops = flops_in(self._read_here(self.spec.options["weights"]))
        return math.ceil(epochs * (flops[model] / flops[first]) ** _COST_POWER)

    @classmethod
    def network(cls, spec: RunSpec) -> str:
        return " or ".join(Path(each).name for each in models_of(spec))

    def _read_here(self, key: str) -> bytes:
        return fetch(open_store(self.run_location), key)

    @property
    def extras(self) -> list[str]:
        return ["ultralytics"]

    def check_installed(self) -> None:
        require_ultralytics()

    def check(self, gpu: bool = False) -> None:
        self.check_installed()
        if gpu:
            _Process(1).call("require_gpu")  # Not here, where CUDA would keep its memory.

    def start(self, assignment: Assignment, checkpoint: bytes | None) -> _UltralyticsTraining:
        return _UltralyticsTraining(self, assignment, checkpoint)

    def export_text(self, exported: dict[str, Any], trial: TrialEnded, summary: str, output: Path | None) -> str:
        """A file for `yolo train cfg=`. That refuses unknown keys, so the trial's results are comments."""
        model = exported["model"]
        is_file = output and (output.is_file() or not output.exists())
        if output and is_file and (content := self.model_file(model, self._read_here)):
            model = str(_copy_beside(output, Path(model).name, content))
        values = exported["hyperparameters"]
        arguments = training_arguments(values, exported["epochs"], exported["imgsz"], exported["seed"])
        workers = loaders(trial.hardware[-1].threads)
        last = trial.curve[-1]
        resumed = " It was resumed from a checkpoint, so a repeat will differ a little." if trial.resumed else ""
        return (
            f"# {summary}\n# Trial {trial.trial} ended at mAP50-95 {last['map50_95']:.5f} by COCO's rules, and "
            f"{last['ultralytics_map50_95']:.5f} by Ultralytics' own.{resumed}\n"
        ) + to_yaml({"task": "detect", "model": model, **arguments, "workers": workers})

    def training_command(self, file: str) -> str:
        return f"yolo train {shlex.quote(f'cfg={file}')} data=DATA.yaml"


def _users_file(name: str) -> bytes | None:
    if is_remote(name):
        return read_location(name)
    return file.read_bytes() if (file := Path(name).expanduser()).is_file() else None


def _copy_beside(output: Path, name: str, content: bytes) -> Path:
    """Writes a model's file beside an export. It keeps its name, from which Ultralytics reads the scale."""
    copy = output.absolute().with_name(f"{output.stem}-model") / name
    if not (copy.is_file() and copy.read_bytes() == content):
        with OutputFolder(copy.parent, "export", shared=True) as folder:
            (copy := folder.place(name)).write_bytes(content)
    return copy


_scorers: dict[tuple[str, str], Scorer] = {}


def _scorer(trainer: RunTrainer, split: str) -> Scorer:
    """The split's scorer, made once in a process."""
    summary = trainer.manifest.summary
    if (key := (summary.fingerprint, split)) not in _scorers:
        _scorers[key] = Scorer([each.annotation for each in trainer.dataset.samples(split)], len(summary.classes))
    return _scorers[key]
