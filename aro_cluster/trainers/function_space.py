"""The space of a user's function, which its spec declares in full."""

import reprlib
from collections.abc import Mapping
from typing import Any

import msgspec

from aro_cluster.search.space import Parameter
from aro_cluster.trainers.space_edits import SpaceAndDefaults
from aro_datasets.errors import AroError, refuse_unknown


class _Range(msgspec.Struct):
    low: int | float
    high: int | float
    log: bool = False
    default: int | float | None = None


def declared_space(entries: Mapping[str, Any]) -> SpaceAndDefaults:
    parameters, defaults = [], {}
    for name, entry in entries.items():
        if isinstance(entry, list):
            raise AroError(
                f"{name}: a list could be a range or choices. Write {{low: A, high: B}} or {{choices: [...]}}."
            )
        if not isinstance(entry, dict):
            (defaults[name],) = _of_one_type(name, [entry])
            continue
        try:
            parameter, defaults[name] = _choice(name, entry) if "choices" in entry else _number(name, entry)
            parameter.encode(defaults[name])
        except msgspec.ValidationError as error:
            raise AroError(f"{name}: {error}. Write {{low: A, high: B}} or {{choices: [...]}}.") from error
        except (ValueError, OverflowError) as error:
            raise AroError(str(error)) from error
        parameters.append(parameter)
    if not parameters:
        raise AroError(
            "A training function needs a spec with its space, as in `space: {lr: {low: 0.1, high: 1.0}}`."
        )
    return parameters, defaults


def _number(name: str, entry: Mapping[str, Any]) -> tuple[Parameter, Any]:
    refuse_unknown(entry, (*_Range.__struct_fields__, "choices"), f"{name} key")
    given = msgspec.convert(entry, _Range)
    whole = not any(isinstance(each, float) for each in (given.low, given.high, given.default))
    parameter = Parameter(name, float(given.low), float(given.high), given.log, whole)
    default = parameter.decode(0.5) if given.default is None else given.default
    return parameter, default if whole else float(default)


def _choice(name: str, entry: Mapping[str, Any]) -> tuple[Parameter, Any]:
    refuse_unknown(entry, ("choices", "default"), f"{name} key")
    choices = msgspec.convert(entry["choices"], list[Any])
    Parameter(name, choices=tuple(choices))
    default, *choices = _of_one_type(name, [entry.get("default", choices[0]), *choices])
    return Parameter(name, choices=tuple(dict.fromkeys(choices))), default


def _of_one_type(name: str, values: list[Any]) -> list[Any]:
    """They share a column of trials.parquet."""
    kinds = set(map(type, values))
    if kinds == {int, float}:
        return list(map(float, values))
    if len(kinds) > 1 or not kinds <= {bool, int, float, str}:
        raise AroError(f"{name} must be all numbers, all text, or true and false, not {reprlib.repr(values)}.")
    return values
