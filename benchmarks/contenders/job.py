"""What a contender is asked to do, and what it reports."""

import sys
from pathlib import Path
from typing import Any

import msgspec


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
    model: str = ""
    options: dict[str, Any] = {}
    folder: str = ""
    launched: float = 0.0

    @property
    def lengths(self) -> list[int]:
        """The epochs of each trial."""
        return [self.warm_up_epochs or self.epochs] * (self.trials - 1) + [self.epochs]

    @classmethod
    def given(cls) -> "Job":
        return msgspec.json.decode(sys.argv[1], type=cls)


class Point(msgspec.Struct, frozen=True):
    seconds: float
    """Since the trial began."""
    map50: float = 0.0
    map50_95: float = 0.0


class Outcome(msgspec.Struct, frozen=True):
    cold_seconds: float
    """From the launch of the process to the end of its first trial."""
    lanes: list[list[float]]
    """The seconds of each trial, for each of those that ran side by side."""
    curve: list[Point]
    detections: list[list[float]]
    """Both are the last trial's."""
    gpu_bytes: int
    floor_seconds: float = 0.0
    """One forward and backward pass of the bare network."""
    mode: str = ""

    def write(self, folder: str) -> None:
        Path(folder, "outcome.json").write_bytes(msgspec.json.encode(self))

    @classmethod
    def read(cls, folder: Path) -> "Outcome":
        return msgspec.json.decode((folder / "outcome.json").read_bytes(), type=cls)
