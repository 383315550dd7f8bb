"""A search space, and its map to the unit cube in which the rabbits move."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_CHOICE_DISTANCE = 0.7
"""How far apart two choices are, where a number's whole range is 1."""


@dataclass(frozen=True)
class Condition:
    """Says in which trials a parameter is active, and what it is in the others."""

    needs: tuple[tuple[str, tuple[Any, ...]], ...]
    """Other parameters, each of which must be active and have one of these values."""
    otherwise: Any
    """It may lie outside the parameter's range."""


@dataclass(frozen=True)
class Parameter:
    """A choice if `choices` is set, and otherwise a number from `low` to `high`, both included."""

    name: str
    low: float = 0.0
    high: float = 1.0
    log: bool = False
    integer: bool = False
    step: float | None = None
    """Values are multiples of it, as both bounds must be."""
    choices: tuple[Any, ...] | None = None
    when: Condition | None = None

    def __post_init__(self) -> None:
        if self.choices is not None:
            if not self.choices:
                raise ValueError(f"{self.name} has no choices.")
        elif not (math.isfinite(self.high - self.low) and self.low <= self.high):
            raise ValueError(f"{self.name} needs finite bounds with low <= high, not {self.low} and {self.high}.")
        elif self.log and self.low <= 0:
            raise ValueError(f"{self.name} is on a log scale, so its low must be above 0. Or set log to false.")

    def decode(self, unit: float) -> Any:
        """Returns the value at a coordinate from 0 to 1."""
        if self.choices is not None:
            return self.choices[min(int(unit * len(self.choices)), len(self.choices) - 1)]
        low, high = self._edges()
        value = low + unit * (high - low)
        value = math.exp(value) if self.log else value
        if self._grid:
            value = round(value / self._grid) * self._grid
        value = min(max(value, self.low), self.high)
        return round(value) if self.integer else float(value)

    def encode(self, value: Any) -> float:
        """Returns the coordinate of a value. Raises ValueError for one that it never has."""
        if self.when and value == self.when.otherwise:
            value = self.nearest(value)
        if self.choices is not None:
            if value not in self.choices:
                raise ValueError(f"{self.name} must be one of {list(self.choices)}, not {value!r}.")
            return (self.choices.index(value) + 0.5) / len(self.choices)
        if not self.low <= value <= self.high:
            raise ValueError(f"{self.name} must be from {self.low:g} to {self.high:g}, not {value!r}.")
        low, high = self._edges()
        return ((math.log(value) if self.log else value) - low) / (high - low) if high > low else 0.5

    def nearest(self, value: Any) -> Any:
        """`value` if this parameter can take it, and otherwise the nearest number or the first choice."""
        if self.choices is not None:
            return value if value in self.choices else self.choices[0]
        nearest = min(max(value, self.low), self.high)
        return round(nearest) if self.integer else float(nearest)

    def features(self, units: Array) -> Array:
        """Returns the model's columns for these coordinates: one for a number, or one for each choice."""
        if self.choices is not None:
            chosen = np.minimum(units * len(self.choices), len(self.choices) - 1).astype(int)
            return np.equal.outer(chosen, range(len(self.choices))) * _CHOICE_DISTANCE / math.sqrt(2)
        if self._grid:
            low, high = self._edges()
            values = np.exp(low + units * (high - low)) if self.log else low + units * (high - low)
            values = (np.round(values / self._grid) * self._grid).clip(self.low, self.high)
            units = ((np.log(values) if self.log else values) - low) / (high - low)
        return units[:, None]

    @property
    def _grid(self) -> float:
        return self.step or float(self.integer)

    def _edges(self) -> tuple[float, float]:
        # Half a step beyond each bound, so that the end values get as much of the cube as the others.
        low, high = self.low - self._grid / 2, self.high + self._grid / 2
        return (math.log(low), math.log(high)) if self.log else (low, high)


class Space:
    """The parameters, each of which is an axis of the cube."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self.parameters = tuple(parameters)
        if not self.parameters:
            raise ValueError("The space has nothing to search.")
        self.is_choice = np.array([each.choices is not None for each in self.parameters])
        self.owners = np.arange(len(self)).repeat(
            [len(each.choices) if each.choices else 1 for each in self.parameters]
        )
        """The axis of each feature."""

    def __len__(self) -> int:
        return len(self.parameters)

    def decode(self, position: Iterable[float]) -> dict[str, Any]:
        drawn = {each.name: each.decode(unit) for each, unit in zip(self.parameters, position, strict=True)}
        return self.settled(drawn)

    def is_active(self, name: str, values: Mapping[str, Any]) -> bool:
        """Whether a trial with these values searches the parameter."""
        needs = self._conditions[name].needs if name in self._conditions else ()
        return all(values[other] in allowed and self.is_active(other, values) for other, allowed in needs)

    def settled(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values with each inactive parameter at its default, so that equal settings are equal."""
        inactive = (name for name in self._conditions if not self.is_active(name, values))
        return {**values, **{name: self._conditions[name].otherwise for name in inactive}}

    def features(self, positions: Array) -> Array:
        columns = self._without_inactive(positions).T
        return np.hstack([each.features(units) for each, units in zip(self.parameters, columns, strict=True)])

    def encode_known(self, values: Mapping[str, Any]) -> dict[int, float]:
        """Returns, by axis, the coordinates of the parameters that `values` has."""
        return {
            axis: each.encode(values[each.name])
            for axis, each in enumerate(self.parameters)
            if each.name in values
        }

    @cached_property
    def _conditions(self) -> dict[str, Condition]:
        return {each.name: each.when for each in self.parameters if each.when}

    def _without_inactive(self, positions: Array) -> Array:
        """Moves inactive axes to their defaults, so that the model sees no distance along them."""
        if not self._conditions:
            return positions
        needed = {name for each in self._conditions.values() for name, _ in each.needs}
        deciding = [(axis, each) for axis, each in enumerate(self.parameters) if each.name in needed]
        settings = [{each.name: each.decode(row[axis]) for axis, each in deciding} for row in positions.tolist()]
        positions = positions.copy()
        for axis, each in enumerate(self.parameters):
            if each.when:
                inactive = [not self.is_active(each.name, values) for values in settings]
                positions[inactive, axis] = each.encode(each.when.otherwise)
        return positions
