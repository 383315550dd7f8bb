"""Times ONNX graphs as a session of onnxruntime with default options runs them."""

import time
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
import psutil
import torch

from aro_datasets.host.machine import cores
from aro_detector.engine.runtime import device_name
from aro_detector.inference.stand_in import SIDE

_FEWEST_RUNS, _TIMED_SECONDS = 3, 0.1


def this_machine() -> str:
    """What a time depends on, beside the graph."""
    return f"{device_name(torch.device('cpu'))}, cores: {cores()}, onnxruntime {onnxruntime.__version__}"


def others_cpu_seconds() -> float:
    """A clock of the work of all other processes."""
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system) - time.process_time()


def one_image(graph: bytes, size: int, options: onnxruntime.SessionOptions | None = None) -> Callable[[], object]:
    """A call that runs the graph on one image."""
    options = options or onnxruntime.SessionOptions()
    if not options.intra_op_num_threads and cores() < (psutil.cpu_count() or 1):
        options.intra_op_num_threads = cores()  # It would start one for each of the host's, and they would queue.
    options.add_free_dimension_override_by_name(SIDE, size)  # What depends on the size alone is then folded.
    options.log_severity_level = 3  # Its warnings are about the graph, which the user did not write.
    image = np.random.default_rng(0).random((1, 3, size, size), np.float32)
    return partial(onnxruntime.InferenceSession(graph, options).run, None, {"images": image})


def fastest_ms(graph: bytes, size: int) -> float:
    """The time of the run that other work, and the first allocations, disturbed least."""
    timer, seconds = timeit.Timer(one_image(graph, size)), list[float]()
    while len(seconds) < _FEWEST_RUNS or sum(seconds) < _TIMED_SECONDS:
        seconds.append(timer.timeit(1))
    return 1000 * min(seconds)
