"""Hyperparameter search for object detectors with Artificial Rabbits Optimization."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aro_cluster.tune.searcher import AROSearch

__version__ = "0.2.0"
__all__ = ["AROSearch", "__version__"]


def __getattr__(name: str) -> Any:
    # Importing Ray takes a second, and most commands never need it.
    if name == "AROSearch":
        from aro_cluster.tune.searcher import AROSearch

        return AROSearch
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
