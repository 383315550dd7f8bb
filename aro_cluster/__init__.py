"""Hyperparameter search for object detectors with Artificial Rabbits Optimization."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aro_cluster.tune.scheduler import AROScheduler
    from aro_cluster.tune.searcher import AROSearch

__version__ = "0.6.1"
__all__ = ["AROScheduler", "AROSearch", "__version__"]


def __getattr__(name: str) -> Any:
    # Importing Ray takes a second, and most commands never need it.
    if name in ("AROScheduler", "AROSearch"):
        from aro_cluster.tune import scheduler

        return getattr(scheduler, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
