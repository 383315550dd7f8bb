"""Reads the `when` of a space's entries, and decides what of it is known before any trial."""

import graphlib
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from aro_cluster.search.space import Parameter
from aro_datasets.errors import AroError, refuse_unknown
from aro_detector.families.hyperparameter import Hyperparameter

Needs = dict[str, tuple[Any, ...]]
"""Other names, each of which must have one of its values."""
Declared = Mapping[str, Hyperparameter] | None


def needs_of(name: str, entry: Any, declared: Declared) -> Needs:
    """The entry's `when`, with the values of declared hyperparameters checked."""
    when = entry.get("when", {}) if isinstance(entry, dict) else {}
    if not isinstance(when, dict):
        raise AroError(f"{name}: `when` must hold names and values, as in `when: {{optimizer: [adamw, sgd]}}`.")
    needs = {}
    for key, given in when.items():
        other = str(key).lower() if declared else str(key)  # A user's own names keep their letter case.
        values = given if isinstance(given, list) else [given]
        if not values or not all(isinstance(each, int | float | str) for each in values):
            raise AroError(f"{name}: `when` needs one or more values of {other}, not {reprlib.repr(given)}.")
        known = declared.get(other) if declared else None
        try:
            needs[other] = tuple(map(known.check, values) if known else values)
        except AroError as error:
            raise AroError(f"{name}: in `when`: {error}") from error
    return needs


def applying(written: Mapping[str, Any], declared: Declared, fixed: Mapping[str, Any] | None) -> dict[str, Any]:
    """The entries whose conditions on what is `fixed` hold, without those conditions."""
    needs = {name: needs_of(name, entry, declared) for name, entry in written.items()}
    outer = {name: value for name, value in (fixed or {}).items() if name not in written}
    kept: dict[str, Any] = {}
    for name in in_order(needs, {**(declared or {}), **written, **outer}):
        inner = {other: list(values) for other, values in needs[name].items() if other not in outer}
        holds = all(outer[other] in values for other, values in needs[name].items() if other in outer)
        if holds and all(other in kept or other in (declared or ()) for other in inner):
            kept[name] = written[name] | {"when": inner} if needs[name] else written[name]
    return {name: kept[name] for name in written if name in kept}


def in_order(needs: Mapping[str, Needs], known: Collection[str]) -> list[str]:
    """The names, each after those that its condition names."""
    for name, others in needs.items():
        refuse_unknown(others, known, f"name in the `when` of {name}:")
    try:
        return [name for name in graphlib.TopologicalSorter(needs).static_order() if name in needs]
    except graphlib.CycleError as error:
        circle = " needs ".join(reversed(error.args[1]))
        raise AroError(f"The space's `when` conditions go round in a circle: {circle}.") from error


def left_to_trials(
    name: str, needs: Needs, searched: Mapping[str, Parameter], defaults: Mapping[str, Any]
) -> Needs | None:
    """The conditions on searched parameters, or None if one on a fixed value fails."""
    left = {other: values for other, values in needs.items() if other in searched}
    for other, values in left.items():
        _refuse_impossible(name, searched[other], values)
    return left if all(defaults[other] in needs[other] for other in needs if other not in left) else None


def _refuse_impossible(name: str, other: Parameter, values: tuple[Any, ...]) -> None:
    if not (other.choices or other.integer):
        raise AroError(f"{name}: `when` cannot name {other.name}, which is a range. Give {other.name} choices.")
    for value in values:
        if not ((other.choices or isinstance(value, int | float)) and other.nearest(value) == value):
            takes = list(other.choices or ()) or f"whole numbers from {other.low:g} to {other.high:g}"
            raise AroError(f"{name}: `when` needs {other.name} to be {value!r}, but the search tries {takes}.")
