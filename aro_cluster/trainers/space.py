"""Reads the `space` section of a spec into the parameters to search and their defaults."""

import reprlib
from collections.abc import Mapping
from typing import Any

import msgspec

from aro_cluster.search.space import Parameter
from aro_datasets.errors import AroError, refuse_unknown
from aro_detector.families.hyperparameter import Hyperparameter

SpaceAndDefaults = tuple[list[Parameter], dict[str, Any]]
"""The parameters to search, and trial 0's value of every hyperparameter."""

_FORMS = "Write {low: A, high: B} or {choices: [...]}."


class _Range(msgspec.Struct):
    low: int | float
    high: int | float
    log: bool = False
    default: int | float | None = None


def read_space(
    written: Mapping[str, Any], declared: Mapping[str, Hyperparameter] | None = None
) -> SpaceAndDefaults:
    """`written` fixes, narrows or extends the `declared` hyperparameters. Without those, it is the whole space."""
    entries, parameters, defaults = written, [], {}
    if declared:
        refuse_unknown(written, declared, "hyperparameter")
        entries = {name: {} if each.searched else each.default for name, each in declared.items()} | dict(written)
    for name, entry in entries.items():
        known = declared[name] if declared else None
        parameter, defaults[name] = _read_entry(name, entry, known)
        if parameter and (not known or len(parameter.choices or {parameter.low, parameter.high}) > 1):
            parameters.append(parameter)
    if not parameters:
        raise AroError(
            "The spec fixes every hyperparameter, which leaves nothing to search."
            if declared
            else "A training function needs a spec with its space, as in `space: {lr: {low: 0.1, high: 1.0}}`."
        )
    return parameters, defaults


def _read_entry(name: str, entry: Any, known: Hyperparameter | None) -> tuple[Parameter | None, Any]:
    """The parameter, or None for a fixed value, and the default."""
    has_choices = bool(known and known.choices)
    if isinstance(entry, list):
        if not has_choices:
            raise AroError(f"{name}: a list could be a range or choices. {_FORMS}")
        entry = {"choices": entry}
    if not isinstance(entry, dict):
        return None, _checked(name, [entry], known)[0]
    try:
        parameter, default = (_choice if has_choices or "choices" in entry else _number)(name, entry, known)
        parameter.encode(default)  # Refuses a default outside the parameter.
    except msgspec.ValidationError as error:
        raise AroError(f"{name}: {error}. {_FORMS}") from error
    except (ValueError, OverflowError) as error:
        raise AroError(str(error)) from error
    return parameter, default


def _choice(name: str, entry: Mapping[str, Any], known: Hyperparameter | None) -> tuple[Parameter, Any]:
    refuse_unknown(entry, ("choices", "default"), f"{name} key")
    choices = entry.get("choices", known and known.choices)
    if known and not isinstance(choices, list | tuple):
        raise AroError(f"{name}: choices must be a list.")
    choices = _checked(name, choices, known) if known else msgspec.convert(choices, list[Any])
    usual = Parameter(name, choices=tuple(choices)).nearest(known.default if known else choices[0])
    default, *choices = _checked(name, [entry.get("default", usual), *choices], known)
    return Parameter(name, choices=tuple(dict.fromkeys(choices))), default


def _number(name: str, entry: Mapping[str, Any], known: Hyperparameter | None) -> tuple[Parameter, Any]:
    refuse_unknown(entry, ("low", "high", "log", "choices", "default"), f"{name} key")
    if known:
        if not isinstance(log := entry.get("log", known.log), bool):
            raise AroError(f"{name}: log must be true or false.")
        low, high = map(known.check, (entry.get("low", known.range[0]), entry.get("high", known.range[1])))
        parameter = Parameter(name, float(low), float(high), log, isinstance(known.default, int))
        return parameter, known.check(entry.get("default", parameter.nearest(known.default)))
    given = msgspec.convert(entry, _Range)
    whole = not any(isinstance(each, float) for each in (given.low, given.high, given.default))
    parameter = Parameter(name, float(given.low), float(given.high), given.log, whole)
    default = parameter.decode(0.5) if given.default is None else given.default
    return parameter, default if whole else float(default)


def _checked(name: str, values: Any, known: Hyperparameter | None) -> list[Any]:
    """The values in one type, since they share a column of trials.parquet."""
    if known:
        return list(map(known.check, values))
    kinds = set(map(type, values))
    if kinds == {int, float}:
        return list(map(float, values))
    if len(kinds) > 1 or not kinds <= {bool, int, float, str}:
        raise AroError(f"{name} must be all numbers, all text, or true and false, not {reprlib.repr(values)}.")
    return list(values)
