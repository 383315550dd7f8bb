"""What the process of one part is told."""

from pathlib import Path
from typing import Any

import msgspec

from gpu_check.results import record, recorded


class Sizes(msgspec.Struct, frozen=True):
    batch: int
    imgsz: int
    train_epochs: int
    search_imgsz: int
    search_epochs: int
    budget: int
    timed_epochs: int
    accuracy_epochs: int = 3


class Task(msgspec.Struct, frozen=True):
    part: str
    data: str
    gpu: bool
    """False in a rehearsal."""
    sizes: Sizes
    out: str
    scratch: str
    start: str | None = None
    """A folder that stands in for the default's backbone."""

    def record(self, **facts: Any) -> None:
        record(Path(self.out), self.part, **facts)

    def facts_of(self, part: str) -> dict[str, Any]:
        return recorded(Path(self.out)).get(part, {})

    def require(self, holds: object, problem: str) -> None:
        """Fail the part unless it holds."""
        if not holds:
            self.record(problem=problem)
            raise SystemExit(problem)

    def path(self, name: str) -> Path:
        """In the folder that all parts share."""
        return Path(self.scratch, name)
