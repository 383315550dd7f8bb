"""The declaration of one hyperparameter."""

import reprlib
from dataclasses import dataclass

from aro_datasets.errors import AroError, refuse_unknown

Value = float | int | str
NOT_NEGATIVE = (0.0, 1e12)


@dataclass(frozen=True)
class Hyperparameter:
    """A setting that a search can tune."""

    name: str
    default: Value
    meaning: str
    range: tuple[float, float] = (0.0, 1.0)
    """Where a search looks, unless its spec says otherwise."""
    limits: tuple[float, float] = (0.0, 1.0)
    """What the trainer accepts."""
    log: bool = False
    choices: tuple[str, ...] = ()
    searched: bool = True
    part: str | None = None
    """Set where it controls a part that not every model has."""

    def check(self, value: object) -> Value:
        """Return the value in its declared type and spelling, or raise an AroError."""
        if self.choices:
            choice = value.lower() if isinstance(value, str) else reprlib.repr(value)
            spelled = {each.lower(): each for each in self.choices}
            refuse_unknown([choice], spelled, self.name)
            return spelled[choice]
        whole = isinstance(self.default, int)
        low, high = self.limits
        if (
            not isinstance(value, int | float)
            or isinstance(value, bool)
            or not low <= value <= high
            or (whole and value % 1)
        ):
            kind = "a whole number" if whole else "a number"
            raise AroError(f"{self.name} must be {kind} from {low:g} to {high:g}, not {reprlib.repr(value)}.")
        return int(value) if whole else float(value)
