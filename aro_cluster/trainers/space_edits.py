"""The `space` section of a spec, which fixes, narrows or extends the declared hyperparameters."""

from collections.abc import Mapping
from typing import Any

from aro_cluster.search.space import Parameter
from aro_datasets.errors import AroError, refuse_unknown
from aro_detector.families.hyperparameter import Hyperparameter

SpaceAndDefaults = tuple[list[Parameter], dict[str, Any]]

_RANGE_KEYS = ("low", "high", "log")


def edited_space(declared: Mapping[str, Hyperparameter], edits: Mapping[str, Any]) -> SpaceAndDefaults:
    """The parameters to search, and trial 0's value of every hyperparameter."""
    refuse_unknown(edits, declared, "hyperparameter")
    parameters, defaults = [], {}
    for name, hyperparameter in declared.items():
        edit = edits.get(name, {} if hyperparameter.searched else hyperparameter.default)
        if isinstance(edit, list):
            if not hyperparameter.choices:
                raise AroError(
                    f"{name}: a list could be a range or choices. Write {{low: A, high: B}} or {{choices: [...]}}."
                )
            edit = {"choices": edit}
        if not isinstance(edit, dict):
            defaults[name] = hyperparameter.check(edit)
            continue
        try:
            parameter = _parameter(hyperparameter, edit)
            defaults[name] = hyperparameter.check(edit.get("default", parameter.nearest(hyperparameter.default)))
            parameter.encode(defaults[name])
        except ValueError as error:
            raise AroError(str(error)) from error
        if len(parameter.choices) > 1 if parameter.choices else parameter.low < parameter.high:
            parameters.append(parameter)
    if not parameters:
        raise AroError("The spec fixes every hyperparameter, which leaves nothing to search.")
    return parameters, defaults


def _parameter(declared: Hyperparameter, edit: Mapping[str, Any]) -> Parameter:
    name = declared.name
    if declared.choices or "choices" in edit:
        refuse_unknown(edit, ("choices", "default"), f"{name} key")
        choices = edit.get("choices", declared.choices)
        if not isinstance(choices, list | tuple):
            raise AroError(f"{name}: choices must be a list.")
        return Parameter(name, choices=tuple(dict.fromkeys(map(declared.check, choices))))
    refuse_unknown(edit, (*_RANGE_KEYS, "choices", "default"), f"{name} key")
    usual = dict(zip(_RANGE_KEYS, (*declared.range, declared.log), strict=True))
    low, high, log = (edit.get(key, usual[key]) for key in _RANGE_KEYS)
    if not isinstance(log, bool):
        raise AroError(f"{name}: log must be true or false.")
    return Parameter(
        name, float(declared.check(low)), float(declared.check(high)), log, isinstance(declared.default, int)
    )
