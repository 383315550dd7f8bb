"""Calls into timm, transformers and the hub's client, without their chatter or their tracebacks."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from aro_datasets.errors import AroError

_LOGGERS = "timm", "transformers", "huggingface_hub"


@contextmanager
def quietly(name: str) -> Iterator[None]:
    """Silence the libraries, and report any failure of theirs as one of the network called `name`."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (AroError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A config can be wrong in any way.
        raise AroError(f"Could not load {name}: {' '.join(str(error).split())[:300]}") from error
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
