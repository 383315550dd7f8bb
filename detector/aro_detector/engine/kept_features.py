"""A frozen backbone's outputs, kept in the host's memory for as long as there is room."""

from collections.abc import Callable, Hashable

from torch import Tensor

from aro_datasets.host.environment import gibibytes
from aro_datasets.host.machine import available_memory, total_memory

Features = list[Tensor]

_LEFT_FREE = 0.3
"""The share of the machine's memory that all trainings on it leave alone."""


class KeptFeatures[Key: Hashable]:
    """What does not fit is computed again, with the same result."""

    def __init__(self) -> None:
        self._kept: dict[Key, Features] = {}

    def get(self, key: Key, compute: Callable[[], Features]) -> Features:
        if key in self._kept:
            return self._kept[key]
        features = compute()
        size = sum(each.nbytes for held in (*self._kept.values(), features) for each in held)
        total = total_memory()
        if size <= gibibytes("ARO_IMAGE_MEMORY", total) and available_memory() >= _LEFT_FREE * total:
            self._kept[key] = features
        return features

    def keep_only(self, wanted: Callable[[Key], bool]) -> None:
        self._kept = {key: features for key, features in self._kept.items() if wanted(key)}
