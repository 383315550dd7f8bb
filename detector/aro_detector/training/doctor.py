"""The self-check on demand, and the speed of the mode that it chose."""

import os
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import msgspec
import torch

from aro_datasets.dataset.shards import open_dataset
from aro_datasets.synthetic import generate
from aro_detector.config.settings import TrainSettings
from aro_detector.data.loading import TrainingData
from aro_detector.device.gpu import installed_gpus
from aro_detector.engine.runtime import Runtime, configure_torch, device_name, training_device, wished_mode
from aro_detector.training.self_check.cache import check_device
from aro_detector.training.starting_weights import starting_weights
from aro_detector.training.startup import runtime_of
from aro_detector.training.trainer import Trainer
from aro_detector.training.weights import Weights

_TIMED_SECONDS = 2


class Device(msgspec.Struct, frozen=True):
    name: str
    memory: int | None = None
    capability: str | None = None
    driver: str | None = None


class Check(msgspec.Struct, frozen=True):
    """The mode that the self-check chose, and its speed."""

    device: str
    model: str
    mode: str
    precision: str
    packs: bool
    reasons: tuple[str, ...]
    seconds: float
    images_per_second: float
    imgsz: int
    batch: int
    threads: int


def devices() -> list[Device]:
    """The CPU, and each GPU that the driver knows."""
    gpus = (Device(gpu.name, gpu.memory, "{}.{}".format(*gpu.capability), gpu.driver) for gpu in installed_gpus())
    return [Device(device_name(torch.device("cpu"))), *gpus]


def torch_versions() -> dict[str, str]:
    versions = {"torch": torch.__version__, "cuda": torch.version.cuda}
    if torch.cuda.is_available():
        with suppress(RuntimeError):  # It does not suit the GPU, which the check will say.
            versions["cudnn"] = str(torch.backends.cudnn.version())
    return {name: str(version) for name, version in versions.items() if version}


def check(settings: TrainSettings) -> Check:
    """Check the device anew, whatever the cache holds, and keep the result for later trainings."""
    device, file = training_device(), starting_weights(settings)
    start = Weights.from_bytes(file, settings.network) if file else None
    architecture = start.completed(settings.architecture) if start else settings.architecture
    began = time.monotonic()
    threads = configure_torch(device, settings.threads)
    result = check_device(device, architecture, wished_mode(device, settings), anew=True)
    runtime, seconds = runtime_of(device, threads, result), time.monotonic() - began
    return Check(
        device=runtime.device_name,
        model=settings.network,
        mode=runtime.mode,
        precision=runtime.precision,
        packs=runtime.packs,
        reasons=runtime.reasons,
        seconds=seconds,
        images_per_second=_images_per_second(settings, runtime, start),
        imgsz=settings.imgsz,
        batch=settings.hyperparameters["batch"],
        threads=threads,
    )


def _images_per_second(settings: TrainSettings, runtime: Runtime, start: Weights | None) -> float:
    """Time warm training steps on generated images, without validation."""
    count = settings.hyperparameters["batch"] * (8 if runtime.device.type == "cuda" else 1)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        generate(images := Path(scratch, "images"), train=count, val=1)
        with mock.patch.dict(os.environ, ARO_CACHE_DIR=scratch):  # They are of no use to a later command.
            data = TrainingData(open_dataset(str(images)), settings.imgsz, runtime.device)
        with Trainer(data, settings, runtime, start).engine() as (engine, lane):
            epoch = partial(engine.train, settings, 0, threading.Event())
            lane.submit(epoch).result()
            epochs, began = 0, time.monotonic()
            while not epochs or time.monotonic() - began < _TIMED_SECONDS:
                lane.submit(epoch).result()
                epochs += 1
            return epochs * count / (time.monotonic() - began)
