"""Times networks on the machine that is to run the detector, for a search on another."""

from collections.abc import Iterator
from pathlib import Path

from aro_detector.config.recipes import SEARCHED_NETWORKS
from aro_detector.config.settings import TrainOptions
from aro_detector.inference.latency_file import Latencies
from aro_detector.inference.speed import Meter
from aro_detector.inference.stand_in import StandIn
from aro_detector.inference.timing import this_machine

_SIZES = 64, 128, 192, 256, 320, 416, 512, 640, 800, 1024
_SLOWEST_MS = 2000
_USUAL_CLASSES = 20


def time_target(file: Path, other: TrainOptions, classes: int | None) -> Iterator[tuple[Latencies, str]]:
    """Time the searched networks and one other, and yield the file's content and the flags as each is written.

    Further networks in the file stay, if they were timed on such a machine and for as many classes.
    """
    before = Latencies.read(file) if file.is_file() else Latencies(this_machine(), _USUAL_CLASSES, {})
    latencies = Latencies(this_machine(), classes or before.classes, {})
    if before.machine == latencies.machine and before.classes >= latencies.classes:
        latencies.ms.update(before.ms)
    searched = (TrainOptions(model=model, backbone=backbone) for model, backbone in SEARCHED_NETWORKS)
    for flags, options in {each.architecture.flags: each for each in (other, *searched)}.items():
        latencies.ms[flags] = _times(options, latencies.classes)
        latencies.write(file)
        yield latencies, flags


def _times(options: TrainOptions, classes: int) -> dict[int, float]:
    meter = Meter(StandIn.downloaded(options, classes))
    meter.forget_times()
    times = {}
    for size in _SIZES:
        times[size] = round(meter.time(size), 3)
        if times[size] > _SLOWEST_MS:
            break
    return times
