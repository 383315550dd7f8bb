"""The rule by which an arm that cannot choose them gets its image size and its length."""

from collections.abc import Callable
from typing import NamedTuple

SIZES = (128, 160, 192, 224, 256, 320, 416, 512, 640)
LEAST_EPOCHS, MOST_EPOCHS = 16, 300
TRAININGS = 5
"""How many of its longest trainings fit a peer's search."""
_FILLED = 0.95


class Pace(NamedTuple):
    """The seconds of a training, as timed at one size. An epoch's are taken to grow with the pixels."""

    imgsz: int
    epoch: float
    start: float = 0.0

    def epochs_in(self, seconds: float, imgsz: int) -> int:
        epoch = self.epoch * (imgsz / self.imgsz) ** 2
        return min(max(int((_FILLED * seconds - self.start) / epoch), 1), MOST_EPOCHS)

    def size_for(self, seconds: float, epochs: int = LEAST_EPOCHS) -> int:
        """The largest size at which so many epochs fit, or else the smallest."""
        return max((each for each in SIZES if self.epochs_in(seconds, each) >= epochs), default=SIZES[0])


def filling(seconds: float, timed: Callable[[int], Pace]) -> tuple[int, int]:
    """The largest size at which `LEAST_EPOCHS` fit, and the epochs that then fill the time.

    Each size that it settles on is timed again, since part of an epoch does not grow with the pixels.
    """
    pace = timed(SIZES[0])
    while (imgsz := pace.size_for(seconds)) > pace.imgsz:
        pace = timed(imgsz)
    return pace.imgsz, pace.epochs_in(seconds, pace.imgsz)
