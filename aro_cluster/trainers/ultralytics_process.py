"""The process of one Ultralytics training. It pauses after each epoch, until the parent asks for more."""

import errno
import math
import os
import pickle
import shutil
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any
from unittest import mock

import numpy as np
import psutil

from aro_cluster.trainers.ultralytics_space import loaders
from aro_datasets.errors import AroError, UnusableGpuError
from aro_detector.scoring.limits import Limits

# Nothing is installed or reported, and the user's own settings, with their loggers, are not read.
_QUIET = {"YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false", "YOLO_OFFLINE": "true"}
_THEIR_SCORES = {"ultralytics_map50": "metrics/mAP50(B)", "ultralytics_map50_95": "metrics/mAP50-95(B)"}
_THEIR_CANDIDATES = 30_000
_COUNTED_SIZE = 128


def send(message: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


class Session:
    """Sets Ultralytics up, and answers the parent's requests, each of which names a method."""

    def __init__(self, requests: SimpleQueue[Any], answers: IO[bytes], folder: Path, threads: int) -> None:
        os.environ.update(_QUIET, YOLO_CONFIG_DIR=str(folder))
        import ultralytics
        from ultralytics.data import base, dataset, utils
        from ultralytics.engine import trainer
        from ultralytics.utils import torch_utils

        switches = [name for name, value in ultralytics.settings.items() if isinstance(value, bool)]
        # Its Ray hook does nothing here, but loading it draws random numbers, as it will in the user's training.
        ultralytics.settings.update({name: name == "raytune" for name in switches})
        torch_utils.NUM_THREADS = dataset.NUM_THREADS = base.NUM_THREADS = threads
        trainer.check_amp = amp_is_safe
        # Trials share the folder, and would race for its labels.cache. No plot is drawn, so no font is fetched.
        dataset.save_dataset_cache_file = lambda prefix, path, labels, version: labels.update(version=version)
        utils.check_font = lambda font: None
        self._requests, self._answers, self._folder, self._yolo = requests, answers, folder, ultralytics.YOLO
        self._loaders = loaders(threads)
        self._found: list[np.ndarray[Any, Any]] = []
        self._training = False

    def serve(self) -> None:
        """Answers requests. During a training, it returns when the next epoch is asked for."""
        from aro_detector.device.memory import as_memory_error

        while True:
            name, *arguments = self._requests.get()
            if name == "next_epoch" and self._training:
                return
            try:
                with as_memory_error():
                    answer = getattr(self, name)(*arguments)
            except Exception as error:
                answer = _portable(error)
            send(answer, self._answers)

    def find(self, name: str) -> bytes | None:
        """The weights that the name stands for, downloaded if need be. None for an architecture alone."""
        model = self._loaded(name)
        return Path(model.ckpt_path).read_bytes() if model.ckpt else None

    def flops(self, name: str) -> int:
        """The model's arithmetic for one small image."""
        from aro_detector.inference.flops import FlopCounter

        network = self._loaded(name).model.float().eval().requires_grad_(False)
        with FlopCounter() as counter:
            network(next(network.parameters()).new_zeros(1, 3, _COUNTED_SIZE, _COUNTED_SIZE))
        return counter.flops

    def _loaded(self, name: str) -> Any:
        try:
            return self._yolo(name)
        except ConnectionError as error:
            raise AroError(
                f"Ultralytics could not download {name}. Copy that file to this machine and give --model PATH, "
                f"or train from scratch with --model {Path(name).stem}.yaml. It says: {error}"
            ) from error
        except Exception as error:
            raise AroError(f"Ultralytics cannot load --model {Path(name).name}: {error}") from error

    def require_gpu(self) -> None:
        from aro_detector.device.gpu import require_gpu

        require_gpu()

    def begin(self, name: str, arguments: dict[str, Any], gpu: bool, limits: Limits) -> tuple[str, bool]:
        """Loads the model. Returns the device's name, and whether it is a GPU."""
        from aro_detector.engine.runtime import best_device, device_name

        if gpu:
            self.require_gpu()
        self._model, self._arguments = (
            self._yolo(name),
            arguments | {"workers": self._loaders} | use_limits(limits),
        )
        if self._model.task != "detect":
            raise AroError(f"The model is for the task {self._model.task!r}. aro tunes detectors.")
        return device_name(device := best_device()), device.type != "cpu"

    def next_epoch(self) -> None:
        """Runs the whole training, which answers this request and the later ones. None is the end."""
        from ultralytics.models.yolo.detect import DetectionTrainer

        session = self

        class Trainer(DetectionTrainer):  # type: ignore[misc]
            def get_dataloader(self, path: str, batch_size: int = 16, rank: int = 0, mode: str = "train") -> Any:
                workers = self.args.workers // (1 if mode == "train" else 2)  # It doubles them for validation.
                with mock.patch.object(self.args, "workers", workers):
                    return super().get_dataloader(path, batch_size, rank, mode)

            def get_validator(self) -> Any:
                return session._watched(super().get_validator())

            def final_eval(self) -> None:
                """Does nothing. Theirs scores the best epoch, and a trial's fitness is the last one's."""

            def _handle_nan_recovery(self, epoch: int) -> bool:
                if not math.isfinite(float(self.loss)):
                    raise FloatingPointError(f"Training diverged in epoch {epoch + 1}. Lower lr0.")
                return False

            def _build_train_pipeline(self) -> None:
                if self.batch_size != session._arguments["batch"]:  # It halves the batch when out of memory.
                    raise MemoryError("The batch does not fit on the device.")
                super()._build_train_pipeline()

        self._model.add_callback("on_fit_epoch_end", self._report)
        self._training = True
        try:
            self._model.train(Trainer, **self._arguments, save_dir=str(self._folder / "train"), plots=False)
        finally:
            self._training = False

    def last_weights(self) -> bytes:
        return self._last.read_bytes()

    def test(self, limits: Limits) -> np.ndarray[Any, Any]:
        from ultralytics.models.yolo.detect import DetectionValidator

        options = {name: self._arguments[name] for name in ("data", "imgsz", "batch", "workers")}
        self._yolo(self._last).val(
            lambda **given: self._watched(DetectionValidator(**given)),
            **options,
            **use_limits(limits),
            split="test",
            plots=False,
            save_dir=str(self._folder / "test"),
        )
        return self._detections()

    def _report(self, trainer: Any) -> None:
        self._last = Path(trainer.last)
        scores = {ours: float(trainer.metrics[theirs]) for ours, theirs in _THEIR_SCORES.items()}
        scores["loss"] = sum(trainer.label_loss_items(trainer.tloss).values())
        send((scores, self._detections()), self._answers)
        self.serve()

    def _watched(self, validator: Any) -> Any:
        """Makes the validator keep its detections, in the original images' pixels, for our own scorer."""
        update = validator.update_metrics

        def keep_and_update(predictions: list[Any], batch: Any) -> None:
            for index, found in enumerate(predictions):
                image = validator._prepare_batch(index, batch)
                scaled = validator.scale_preds(found, image)
                corners, *rest = (scaled[name].double().cpu().numpy() for name in ("bboxes", "conf", "cls"))
                number = np.full(len(corners), int(Path(image["im_file"]).stem))
                self._found.append(
                    np.column_stack([number, corners[:, :2], corners[:, 2:] - corners[:, :2], *rest])
                )
            update(predictions, batch)

        validator.update_metrics = keep_and_update
        return validator

    def _detections(self) -> np.ndarray[Any, Any]:
        found, self._found = self._found, []
        return np.concatenate(found)


def use_limits(limits: Limits) -> dict[str, int]:
    """Gives their NMS our limits and unlimited time. Returns the one limit that is an argument of theirs."""
    from ultralytics.utils import nms

    candidates = max(_THEIR_CANDIDATES, limits.candidates)
    nms.non_max_suppression = partial(nms.non_max_suppression, max_nms=candidates, max_time_img=math.inf)
    return {"max_det": limits.detections}


def amp_is_safe(model: Any) -> bool:
    """Whether this model works in mixed precision. Their own check would download another model to try."""
    from ultralytics.utils.checks import check_amp

    from aro_detector.device.half_precision import convolutions_agree_in_fp16

    with mock.patch("ultralytics.YOLO", side_effect=ConnectionError):  # Offline, it only refuses known bad GPUs.
        return check_amp(model) and convolutions_agree_in_fp16(model)


def _portable(error: Exception) -> Exception:
    """The error in a type that the parent can unpickle without importing Ultralytics."""
    ours = (AroError, UnusableGpuError, FloatingPointError, MemoryError)
    if type(error) in ours or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT):
        return error
    text = f"{type(error).__name__}: {error}"
    return MemoryError(text) if isinstance(error, MemoryError) else AroError(text)


def _take_standard_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Takes standard input and output for requests and answers. What is printed goes to standard error."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, answers


def _listen(pipe: IO[bytes], requests: SimpleQueue[Any], folder: Path) -> None:
    """Passes requests on, and ends this process, whatever it is doing, once the parent has gone."""
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            requests.put(pickle.load(pipe))
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _main(folder: Path, threads: int) -> None:
    (pipe, answers), requests = _take_standard_streams(), SimpleQueue[Any]()
    threading.Thread(target=_listen, args=[pipe, requests, folder], daemon=True).start()
    Session(requests, answers, folder, threads).serve()


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
