"""Settings that belong to a machine rather than to a run."""

import os
from typing import Annotated

import msgspec

from aro_datasets.errors import AroError

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


def gibibytes(variable: str, default: int) -> int:
    """Reads an environment variable in GiB, and returns bytes."""
    amount = _amount(variable, "GiB")
    return default if amount is None else int(amount * 2**30)


def seconds(variable: str, default: float) -> float:
    amount = _amount(variable, "seconds")
    return default if amount is None else amount


def _amount(variable: str, unit: str) -> float | None:
    if not (text := os.environ.get(variable)):
        return None
    try:
        return msgspec.convert(text, _Amount, strict=False)
    except msgspec.ValidationError:
        raise AroError(f"{variable} must be a number of {unit}, such as 8 or 0.5, not {text!r}.") from None
