"""Reads the `space` section of a spec into the parameters to search and their defaults, and writes it back."""

import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

import msgspec

from aro_cluster.search.space import Condition, Parameter, Space
from aro_cluster.trainers.conditions import applying, in_order, left_to_trials, needs_of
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
    written: Mapping[str, Any],
    declared: Mapping[str, Hyperparameter] | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> SpaceAndDefaults:
    """`written` fixes, narrows or extends the `declared` hyperparameters. Without those, it is the whole space.

    A `when` may also name what is `fixed`. An entry whose condition on that fails is as if it were not written.
    """
    entries = applying(written, declared, fixed)
    if declared:
        refuse_unknown(entries, declared, "hyperparameter")
        entries = {name: {} if each.searched else each.default for name, each in declared.items()} | entries
    needs = {name: needs_of(name, entry, declared) for name, entry in entries.items()}
    searched: dict[str, Parameter] = {}
    defaults = dict.fromkeys(entries)
    never_active: set[str] = set()
    for name in in_order(needs, entries):
        known = declared[name] if declared else None
        parameter, defaults[name] = _read_entry(name, entries[name], known)
        if not parameter:
            continue
        left = left_to_trials(name, needs[name], searched, defaults)
        if left is None or never_active & needs[name].keys():
            never_active.add(name)
            continue
        when = Condition(tuple(left.items()), defaults[name]) if left else None
        defaults[name] = parameter.nearest(defaults[name])
        if when or not known or len(parameter.choices or {parameter.low, parameter.high}) > 1:
            searched[name] = dataclasses.replace(parameter, when=when)
    if not searched:
        raise AroError(
            "The spec fixes every hyperparameter, which leaves nothing to search."
            if declared
            else "A training function needs a spec with its space, as in `space: {lr: {low: 0.1, high: 1.0}}`."
        )
    parameters = [searched[name] for name in entries if name in searched]
    return parameters, Space(parameters).settled(defaults)


def written_entry(parameter: Parameter, default: Any) -> dict[str, Any]:
    """The entry of a spec's `space` that gives this parameter."""
    entry: dict[str, Any]
    if parameter.choices:
        entry = {"choices": list(parameter.choices)}
    else:
        kind = int if parameter.integer else float
        entry = {"low": kind(parameter.low), "high": kind(parameter.high), "log": parameter.log}
    if not (when := parameter.when):
        return entry | {"default": default}
    return entry | {"default": when.otherwise, "when": {name: list(values) for name, values in when.needs}}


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
        if "when" not in entry:
            parameter.encode(default)  # Refuses a default outside the parameter.
        elif known and "default" not in entry:
            default = known.default  # A range for some trials must not move the others' value.
    except msgspec.ValidationError as error:
        raise AroError(f"{name}: {error}. {_FORMS}") from error
    except (ValueError, OverflowError) as error:
        raise AroError(str(error)) from error
    return parameter, default


def _choice(name: str, entry: Mapping[str, Any], known: Hyperparameter | None) -> tuple[Parameter, Any]:
    refuse_unknown(entry, ("choices", "default", "when"), f"{name} key")
    choices = entry.get("choices", known and known.choices)
    if known and not isinstance(choices, list | tuple):
        raise AroError(f"{name}: choices must be a list.")
    choices = _checked(name, choices, known) if known else msgspec.convert(choices, list[Any])
    usual = Parameter(name, choices=tuple(choices)).nearest(known.default if known else choices[0])
    default, *choices = _checked(name, [entry.get("default", usual), *choices], known)
    return Parameter(name, choices=tuple(dict.fromkeys(choices))), default


def _number(name: str, entry: Mapping[str, Any], known: Hyperparameter | None) -> tuple[Parameter, Any]:
    refuse_unknown(entry, ("low", "high", "log", "choices", "default", "when"), f"{name} key")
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
