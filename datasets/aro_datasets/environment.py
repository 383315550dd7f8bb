"""Settings that belong to a machine rather than to a run."""

import os
from typing import Annotated

import msgspec

from aro_datasets.errors import AroError

_Gibibytes = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


def gibibytes(variable: str, default: int) -> int:
    """An environment variable's value in bytes."""
    if not (text := os.environ.get(variable)):
        return default
    try:
        return int(msgspec.convert(text, _Gibibytes, strict=False) * 2**30)
    except msgspec.ValidationError:
        raise AroError(f"{variable} must be a number of GiB, such as 8 or 0.5, not {text!r}.") from None
