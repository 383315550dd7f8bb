"""A frozen backbone's outputs, kept in the host's memory for as long as there is room."""

from collections.abc import Callable, Hashable

from torch import Tensor

from aro_datasets.host.machine import available_memory

Features = list[Tensor]

_MEMORY_SHARE = 0.4
"""Of what is free or kept here, so that trainings on one machine together never fill it."""


class KeptFeatures[Key: Hashable]:
    """What does not fit is computed again, with the same result."""

    def __init__(self) -> None:
        self._kept: dict[Key, Features] = {}

    def get(self, key: Key, compute: Callable[[], Features]) -> Features:
        if key in self._kept:
            return self._kept[key]
        features = compute()
        size = sum(each.nbytes for held in (*self._kept.values(), features) for each in held)
        if size <= _MEMORY_SHARE * (available_memory() + size):
            self._kept[key] = features
        return features

    def keep_only(self, wanted: Callable[[Key], bool]) -> None:
        self._kept = {key: features for key, features in self._kept.items() if wanted(key)}
