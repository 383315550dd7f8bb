"""Plays staged searches through the real coordinator, with made-up detectors and a made-up clock."""

import heapq
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from aro_cluster.driver.assignments import assignment_of
from aro_cluster.driver.coordinator import Coordinator, OutOfTimeError
from aro_cluster.driver.creation import create_or_reopen
from aro_cluster.driver.driver import Driver
from aro_cluster.driver.trial import AtStopEpoch
from aro_cluster.run.heartbeat import Progress
from aro_cluster.run.log import Log
from aro_cluster.run.records import Hardware, TrialEnded
from aro_cluster.trainers.specs import load_spec
from aro_cluster.trainers.staged.length import LengthFitter
from aro_datasets.storage.store import open_store
from aro_detector.inference.speed import Speed, Speeds


def gflops(backbone, imgsz):
    return (230 if "dinov2" in backbone else 40 if "resnet" in backbone else 12) * imgsz**2 / 1e6


def made_up_speeds(networks, sizes, classes, **options):
    """Ten milliseconds for a GFLOP."""
    works = [{size: gflops(each.backbone, size) for size in sizes} for each, _ in networks]
    return Speeds("a board", [{size: Speed(work, 10 * work) for size, work in each.items()} for each in works])


def _stopped_at(ended, epoch):
    return replace(ended, status="stopped", curve=ended.curve[:epoch])


def _next_event(ended, stops):
    """The time of the trial's next stop epoch, or else of its end."""
    early = sum(point["seconds"] for point in ended.curve[stops[0] :]) if stops else 0
    return ended.time - early, ended.trial, ended, stops


@dataclass
class World:
    """Its scores and times follow other formulas than the search's."""

    epoch_seconds: float = 20
    """Of the default network at 320 px."""
    fixed_share: float = 0.05
    """The part of those that is the same at every size."""
    device: str = "toy"
    levels: dict = field(default_factory=lambda: {"dinov2": 0.6})
    """By a part of the backbone's name. The others reach 0.5."""
    lr_effect: float = 0.05
    noise: float = 0.004
    fails: object = lambda values: False
    start_seconds: float = 2
    failure: str = "failed"
    now: float = 1e9
    lines: list = field(default_factory=list)

    def install(self, monkeypatch):
        monkeypatch.setattr(time, "time", lambda: self.now)
        monkeypatch.setattr("aro_detector.inference.speed.speeds", made_up_speeds)
        monkeypatch.setattr("aro_detector.training.starting_weights.starting_weights", lambda options: None)
        return self

    def true_score(self, values):
        level = next((level for part, level in self.levels.items() if part in values["backbone"]), 0.5)
        grown = math.tanh(values["imgsz"] / 150) * values["epochs"] / (values["epochs"] + 12)
        return level * grown * (1 - self.lr_effect * min(math.log(values["lr"] / 0.002) ** 2, 8))

    def pace(self, values):
        work = gflops(values["backbone"], values["imgsz"]) / gflops("dinov2", 320)
        return self.epoch_seconds * (self.fixed_share + 0.1 * (values["imgsz"] / 320) ** 2 + 0.85 * work)

    def curve(self, values, rng):
        score = self.true_score(values) + rng.normal(0, self.noise)
        return [score * (epoch + 1) / values["epochs"] for epoch in range(values["epochs"])]

    def create(self, dataset, location, **flags):
        spec, store = load_spec(None, flags, staged=True), open_store(str(location))
        return create_or_reopen(spec, dataset, store, note=self.lines.append).run

    def play(self, run, slots=1, trials=None, **limits):
        """Runs the search to its end, or leaves it as if killed once so many trials have started."""
        run.record(Driver(run, force=True, **limits).record)
        log, running = Log(), []
        coordinator = Coordinator(run, log, Progress(slots))
        with suppress(OutOfTimeError):
            while True:
                while len(running) < slots and (candidate := coordinator.next_trial()):
                    if candidate.trial == trials:
                        return run
                    assignment = assignment_of(run, candidate.trial, 1, 1)
                    ended = self._trained(assignment)
                    heapq.heappush(running, _next_event(ended, assignment.stop_epochs if ended.curve else ()))
                if not running:
                    break
                self.now, _, ended, stops = heapq.heappop(running)
                coordinator.check_time()
                if not stops:
                    coordinator.ended(ended)
                elif coordinator.receive(AtStopEpoch(_stopped_at(ended, stops[0]))):
                    heapq.heappush(running, _next_event(ended, stops[1:]))
        self.lines += [text for _, text in log.lines]
        return run

    def _trained(self, assignment):
        values, rng = assignment.values, np.random.default_rng(assignment.seed)
        if self.fails(values):
            return TrialEnded(assignment.trial, self.failure, [], self.now + 1, cause="MemoryError")
        fitter = assignment.seconds is not None and LengthFitter(assignment.seconds, assignment.lengths, 1, 0)
        length, times = assignment.epochs, []
        while len(times) < length:
            times.append(self.pace(values) * rng.uniform(0.95, 1.05) + self.start_seconds * (not times))
            length = fitter.length(length, len(times), sum(times)) if fitter else length
        scores = self.curve(values | {"epochs": length}, rng)
        curve = [{"fitness": score, "seconds": each} for score, each in zip(scores, times, strict=True)]
        return TrialEnded(
            assignment.trial, "complete", curve, self.now + sum(times), [Hardware(self.device, 1, "fp32")]
        )
