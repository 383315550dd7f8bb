"""Helpers that tests share."""

import itertools
import os
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from click.testing import CliRunner

from aro_cluster.cli import main
from aro_cluster.driver.assignments import assignment_of
from aro_cluster.driver.coordinator import OutOfTimeError
from aro_cluster.driver.creation import create_or_reopen
from aro_cluster.driver.driver import Driver
from aro_cluster.driver.trial import run_trial
from aro_cluster.run.records import Hardware
from aro_cluster.trainers.specs import load_spec
from aro_datasets.errors import StoreError
from aro_datasets.storage.store import open_store
from aro_detector.config.settings import TrainSettings

SCRATCH = "--backbone", "none", "--recipe", "paper"
"""Flags for a training that needs no download, and whose defaults do not change."""
SMALL_MODEL = "--model", "yolov5-n", *SCRATCH
PAPER = {"model": "wbi-yolosf-n", "backbone": "none", "recipe": "paper"}
"""Likewise as settings."""
ARO = [sys.executable, "-m", "aro_cluster"]
_PORT_NUMBERS = itertools.count(os.getpid())
TWO_AXES = TrainSettings(**PAPER).hyperparameters | {"lr": {}, "mosaic": {"default": 0.3}}


def aro(*arguments, succeeds=True, **options):
    done = subprocess.run([*ARO, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options)
    assert (done.returncode == 0) == succeeds, done.stderr
    assert "Traceback" not in done.stderr
    return done


def invoke(*arguments):
    """Runs a command in this process, which is quicker than `aro`."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        began = time.thread_time()
        if condition():
            return
        assert time.monotonic() < deadline, "timed out"
        time.sleep(min(0.02 + 20 * (time.thread_time() - began), 1))  # A costly condition is asked less often.


def free_port():
    """A port that stays free: it is below those that the system gives out, and no other test worker draws it."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    while True:
        port = 20_000 + 750 * (worker % 16) + next(_PORT_NUMBERS) % 750
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def write_files(root, files):
    """Writes the files. An image is given as its (width, height). No two are alike."""
    for number, (name, content) in enumerate(files.items()):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, tuple):
            pixels = np.random.default_rng(number).integers(0, 255, (*content[::-1], 3), np.uint8)
            content = cv2.imencode(path.suffix.lower(), pixels)[1].tobytes()
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(root)


def read_table(location, name="trials.parquet"):
    return pq.read_table(pa.BufferReader(open_store(str(location)).read(name))).to_pylist()


def new_run(dataset, location, **spec):
    if "trainer" not in spec:
        spec = PAPER | spec
    return create_or_reopen(load_spec(None, {"epochs": 3} | spec), dataset, open_store(str(location)))[0]


@dataclass
class ToyTrainer:
    """A cheap trainer that scores `mosaic`. It logs each epoch, and misbehaves as `faults` says for a seed."""

    log: Path
    faults: dict = field(default_factory=dict)
    packs: int = 1
    noise: float = 0
    slope: float = 1
    epoch_seconds: float = 0
    shares_process = True
    needs_workspace = False

    def check(self, gpu):
        if self.faults.get("check") == "exit":
            os._exit(1)
        if self.faults.get("check") == "hang":
            time.sleep(3600)

    def start(self, assignment, checkpoint):
        hardware = Hardware("toy", assignment.threads, "fp32")
        score = self.slope * assignment.values["mosaic"] + np.random.default_rng(assignment.seed).normal(
            0, self.noise
        )
        return _ToyTraining(self, score, assignment.seed, assignment.epochs, int(checkpoint or 0), hardware)

    def trials_at_once(self, assignment, most):
        if self.faults.get("packing"):
            raise RuntimeError(self.faults["packing"])
        return min(most, self.packs)

    def trained(self):
        """Rows of seed, epoch, process id and visible GPUs."""
        rows = [line.split(" ") for line in self.log.read_text().splitlines()]
        return [(int(seed), int(epoch), int(pid), gpus) for seed, epoch, pid, gpus in rows]


@dataclass
class _ToyTraining:
    trainer: ToyTrainer
    score: float
    seed: int
    length: int
    epoch: int
    hardware: Hardware

    def epochs(self):
        try:
            yield from self._epochs()
        finally:
            with self.trainer.log.with_suffix(".closed").open("a") as log:
                log.write(".")

    def _epochs(self):
        fault = self.trainer.faults.get(self.seed, self.trainer.faults.get("all"))
        while self.epoch < self.length:
            time.sleep(self.trainer.epoch_seconds)
            self.epoch += 1
            with self.trainer.log.open("a") as log:
                log.write(f"{self.seed} {self.epoch} {os.getpid()} {os.environ.get('CUDA_VISIBLE_DEVICES', '')}\n")
            attempts = sum(row[:2] == (self.seed, 2) for row in self.trainer.trained())
            if self.epoch == 2:
                if fault == "wait for a second worker":
                    wait_for(lambda: len({pid for _, _, pid, _ in self.trainer.trained()}) > 1)
                if fault == "hang" or (fault == "hang once" and attempts == 1):
                    time.sleep(3600)
                if fault == "raise":
                    raise KeyError("no such layer")
                if fault == "unreachable":
                    raise StoreError("the bucket is gone.")
                if fault == "exit" or (fault == "exit once" and attempts == 1):
                    wait_for(lambda: list(self.trainer.log.parent.glob("run/checkpoints/*.bin")))
                    os._exit(1)
                if fault == "out of memory" or (fault == "out of memory once" and attempts == 1):
                    raise MemoryError("the GPU is full")
                if fault == "wait for two neighbours":
                    wait_for(lambda: len({seed for seed, *_ in self.trainer.trained()}) > 2)
            score = float("nan") if fault == "nan" and self.epoch == 2 else self.score * self.epoch / self.length
            yield {"map50": score, "map50_95": score / 2}

    def checkpoint(self):
        return str(self.epoch).encode()

    def by_class(self):
        return [self.score / 2, self.score / 4, None]

    def weights(self):
        return str(self.seed).encode()

    def test_scores(self):
        """The reverse of validation, so a search that they steered would go the wrong way."""
        return {"map50": 1 - self.score, "map50_95": (1 - self.score) / 2}


def play(run, trainer, events=None, **options):
    """Runs a search in one slot, with this thread as its worker. It ends as if killed after that many events."""
    with Driver(run, **options) as driver, suppress(OutOfTimeError):
        coordinator, count = driver.coordinator, itertools.count(1)
        while candidate := coordinator.next_trial():
            assignment = assignment_of(run, candidate.trial, threads=1, devices=1)
            with closing(run_trial(trainer, assignment, run.store)) as training:
                for event in training:
                    if next(count) == events:
                        return run
                    goes_on = coordinator.receive(event)
                    coordinator.check_time()
                    if not goes_on:
                        break
    return run
