"""A training that keeps its results in a folder, and goes on from there after an interruption."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
from filelock import FileLock, Timeout

from aro_datasets.decoding.sample_ranges import FULL_16_BITS
from aro_datasets.errors import AroError, listed
from aro_datasets.host.local_paths import lock_folder
from aro_datasets.schema import Dataset
from aro_datasets.storage.parquet import groups_as_parquet
from aro_datasets.storage.store import FolderStore
from aro_datasets.text import read_yaml, to_yaml
from aro_detector.config.settings import FORMER_DEFAULTS, TrainSettings
from aro_detector.config.settings_file import differences, predates_recipes, source_of
from aro_detector.data.loading import TrainingData
from aro_detector.engine.runtime import Runtime
from aro_detector.scoring.limits import ORDINARY
from aro_detector.training.pacing import CheckpointPacer, Write
from aro_detector.training.starting_weights import starting_weights
from aro_detector.training.startup import start_runtime
from aro_detector.training.trainer import Trainer
from aro_detector.training.weights import Weights

BEST, LAST = "best.pt", "last.pt"
_SETTINGS, _CHECKPOINT, _CURVE = "settings.yaml", "checkpoint.pt", "epochs.parquet"
_RESULTS = frozenset({BEST, LAST, _CHECKPOINT, _CURVE})
_AFTER_DECODING = ("box_limits", "sample_range")
"""What is known of the data only once it is decoded."""


def begun_settings(folder: Path) -> dict[str, Any] | None:
    """The stored settings of the folder's training, if it has saved any results."""
    present = set((store := FolderStore(folder)).names())
    return read_yaml(store.root / _SETTINGS) if _SETTINGS in present and present & _RESULTS else None


class TrainingFolder:
    """Starts or resumes the training in a folder. It refuses a folder that holds another."""

    def __init__(self, dataset: Dataset, settings: TrainSettings, folder: Path) -> None:
        dataset.refuse_errors()
        self.store = FolderStore(folder)
        begun = begun_settings(folder)
        before = source_of(begun or {})
        dataset = dataset.as_stored(before.get("data_fingerprint", ""))
        self._fitness = settings.fitness
        own = starting_weights(settings) if settings.weights and not settings.source.revision else None
        source: dict[str, Any] = {
            "data_fingerprint": dataset.summary.fingerprint,
            "weights_sha256": own and hashlib.sha256(own).hexdigest(),
            "revision": None if own else settings.source.revision or before.get("revision"),
            "recipe_values": settings.source.recipe_values,
        }
        self._description = msgspec.to_builtins(settings) | {"source": source}
        self._moved = _moved_folder(begun or {}, settings)
        self._refuse_other_training(_AFTER_DECODING)
        start = Weights.from_bytes(own, str(settings.weights)) if own else self._download(settings)
        if start and start.architecture.origin and not (own or begun):
            source["revision"] = start.architecture.origin.revision
        runtime = start_runtime(settings.threads, settings, dataset.summary.splits["train"].images, start=start)
        images = TrainingData(dataset, settings.imgsz, runtime.device, settings.hyperparameters["enhance"])
        # Epochs that were scored or scaled otherwise could not be compared with new ones.
        if images.scorer.limits != ORDINARY:
            source["box_limits"] = " ".join(map(str, images.scorer.limits))
        if images.sample_range and images.sample_range != FULL_16_BITS:
            source["sample_range"] = " ".join(map(str, images.sample_range))
        self._refuse_other_training()
        self._trainer = Trainer(images, settings, runtime, start)
        if checkpoint := self.store.read_optional(_CHECKPOINT):
            self._trainer.restore(checkpoint, self.store.locate(_CHECKPOINT))
        self._unsaved_best: Weights | None = None

    def _download(self, settings: TrainSettings) -> Weights | None:
        """The pretrained network, if any. To go on needs no hub: last.pt has all that the checkpoint lacks."""
        revision = self._description["source"]["revision"]
        saved = {LAST, _CHECKPOINT} <= set(self.store.names())
        if saved and not self._moved and (revision or settings.architecture.backbone):
            return Weights.from_bytes(self.store.read(LAST), self.store.locate(LAST))
        data = starting_weights(settings, revision)
        return Weights.from_bytes(data, str(settings.weights)) if data else None

    @property
    def runtime(self) -> Runtime:
        return self._trainer.runtime

    @property
    def curve(self) -> list[dict[str, Any]]:
        points = enumerate(self._trainer.curve, 1)
        return [{"epoch": epoch, **point, "fitness": self._fitness.of(point)} for epoch, point in points]

    @property
    def best(self) -> dict[str, Any]:
        return max(self.curve, key=lambda point: point["fitness"])

    def epochs(self) -> Iterator[dict[str, Any]]:
        """Train the epochs that are left, saving now and then, and yield each one's point of the curve."""
        self.store.root.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(lock_folder(self.store.root) / ".lock").acquire(blocking=False)
        except Timeout:
            raise AroError(f"Another process is training in {self.store.location}.") from None
        with lock:
            self._refuse_other_training()
            # An older file stays, since its form tells a repeated command which defaults to take.
            if not predates_recipes(begun_settings(self.store.root) or {}):
                self.store.write(_SETTINGS, to_yaml(self._description).encode())
            with CheckpointPacer() as pacer, closing(self._trainer.epochs()) as epochs:
                for _ in epochs:
                    latest = self.curve[-1]
                    if latest == self.best:
                        self._unsaved_best = self._trainer.weights()
                    if latest["epoch"] < self._trainer.settings.epochs:
                        pacer.save_if_due(self._prepare_save)
                    yield latest
            self._prepare_save()()

    def _prepare_save(self) -> Write:
        """Take what is to be saved now, and return the function that writes it."""
        best, self._unsaved_best = self._unsaved_best, None
        last, curve, checkpoint = self._trainer.weights(), self.curve, self._trainer.checkpoint()

        def write() -> None:
            if best:
                self.store.write(BEST, best.to_bytes())
            self.store.write(LAST, last.to_bytes())
            self.store.write(_CURVE, groups_as_parquet([pa.Table.from_pylist([point]) for point in curve]))
            self.store.write(_CHECKPOINT, checkpoint)  # Last, so that it never runs ahead of the rest.

        return write

    def _refuse_other_training(self, ignored: Iterable[str] = ()) -> None:
        present = set(self.store.names())
        results = sorted(present & _RESULTS)
        if _SETTINGS in present:
            before = read_yaml(self.store.root / _SETTINGS) | self._moved
            source = before.get("source")
            if isinstance(source, dict):
                if not results and "weights_sha256" in source:
                    return  # An earlier attempt of ours, which left nothing to lose.
                before["source"] = source | dict.fromkeys(ignored)
            found = list(differences(_compared(before), _compared(self._description)))
        else:
            found = [f"{name} is there, without a {_SETTINGS}" for name in results]
        if found:
            advice = f" To start from its weights, add --weights {self.store.locate(LAST)}." * (LAST in present)
            raise AroError(
                listed(f"{self.store.location} holds another training:", found) + "\nGive another --out." + advice
            )


def _moved_folder(begun: dict[str, Any], settings: TrainSettings) -> dict[str, str]:
    """The setting that names the pretrained network's folder, if that has moved. Its digest must still agree."""
    key = "model" if settings.architecture.family.is_pretrained else "backbone"
    now, was_folder = getattr(settings, key), str(source_of(begun).get("revision")).startswith("sha256:")
    return {key: now} if was_folder and now != begun.get(key) and Path(now).is_dir() else {}


def _compared(stored: dict[str, Any]) -> dict[str, Any]:
    """The stored settings that decide the result. Those that are newer than the file take their defaults."""
    stored = (FORMER_DEFAULTS if predates_recipes(stored) else {}) | stored
    with suppress(AroError, msgspec.ValidationError):
        settings = msgspec.convert(stored | {"source": {"recipe_values": {}}}, TrainSettings)
        stored |= msgspec.to_builtins(settings) | {"source": stored.get("source")}
    if isinstance(source := stored.get("source"), dict):
        stored["source"] = source | {"recipe_values": None}  # The hyperparameters show any that matter.
    return stored | dict.fromkeys(["threads", "compile", "graphs", "weights"])
