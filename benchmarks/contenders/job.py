"""What a contender is asked to do, and what it reports."""

import os
import sys
import time
from pathlib import Path
from typing import Any

import msgspec


class Point(msgspec.Struct, frozen=True):
    """A moment since the launch of the process, with the validation scores by the contender's own scorer."""

    seconds: float
    cpu_seconds: float
    map50: float = 0.0
    map50_95: float = 0.0


class Job(msgspec.Struct, frozen=True):
    data: str
    imgsz: int
    batch: int
    epochs: int
    trials: int
    threads: int
    gpu: bool
    """Whether it must train on one."""
    warm_up_epochs: int | None = None
    """Of each trial but the last, if they differ from `epochs`."""
    floor: bool = True
    """Whether to time the bare network too."""
    splits: tuple[str, ...] = ("val",)
    """Those to detect in."""
    weights: str = "last.pt"
    """The file to detect with, where a training leaves files."""
    body: str | None = None
    """The safetensors file that the pretrained peer starts from."""
    pretrained: bool = False
    model: str = ""
    options: dict[str, Any] = {}
    folder: str = ""
    launched: float = 0.0

    @property
    def lengths(self) -> list[int]:
        """The epochs of each trial."""
        return [self.warm_up_epochs or self.epochs] * (self.trials - 1) + [self.epochs]

    def now(self, map50: float = 0.0, map50_95: float = 0.0) -> Point:
        return Point(time.time() - self.launched, sum(os.times()[:4]), map50, map50_95)

    @classmethod
    def given(cls) -> "Job":
        return msgspec.json.decode(sys.argv[1], type=cls)


class Outcome(msgspec.Struct, frozen=True):
    cold: Point
    """The end of the first trial."""
    lanes: list[list[float]]
    """The seconds of each trial, for each of those that ran side by side."""
    began: Point
    curve: list[Point]
    detections: dict[str, list[list[float]]]
    """By split. These three are the last trial's."""
    gpu_bytes: int
    floor_seconds: float = 0.0
    """One forward and backward pass of the bare network."""
    mode: str = ""
    details: dict[str, Any] = {}
    """What the contender made of its options."""

    def write(self, folder: str) -> None:
        Path(folder, "outcome.json").write_bytes(msgspec.json.encode(self))

    @classmethod
    def read(cls, folder: Path) -> "Outcome":
        return msgspec.json.decode((folder / "outcome.json").read_bytes(), type=cls)
