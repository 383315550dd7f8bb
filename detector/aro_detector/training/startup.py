"""Sets up a process for training, in a mode that the device's self-check has passed."""

import torch

from aro_detector.config.settings import TrainOptions
from aro_detector.device.gpu import require_gpu
from aro_detector.engine.runtime import Runtime, configure_torch, training_device, wished_mode
from aro_detector.training.self_check.cache import check_device
from aro_detector.training.self_check.checker import CheckResult
from aro_detector.training.weights import Weights


def start_runtime(
    threads: int | None = None,
    options: TrainOptions | None = None,
    images: float = 0,
    needs_gpu: bool = False,
    start: Weights | None = None,
) -> Runtime:
    """Configure torch for training, in the fastest mode that the device's self-check passes.

    `images` is how many an epoch has, times the number of like trainings that this device will run.
    """
    device, options = training_device(needs_gpu), options or TrainOptions()
    threads = configure_torch(device, threads)
    architecture = start.completed(options.architecture) if start else options.architecture
    result = check_device(device, architecture, wished_mode(device, options, images))
    if device.type == "cuda":
        require_gpu()  # The result may be of another day, or another GPU of this type.
    return runtime_of(device, threads, result)


def runtime_of(device: torch.device, threads: int, result: CheckResult) -> Runtime:
    mode = result.mode
    return Runtime(device, threads, mode.precision, mode.compiled, mode.graphs, result.packs, result.reasons)
