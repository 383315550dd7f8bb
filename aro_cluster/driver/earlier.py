"""The settings that `--from` takes over from an earlier run."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from aro_cluster.results.conclusion import conclusion_of
from aro_cluster.run.replay import Run
from aro_cluster.run.spec import RunSpec
from aro_cluster.search.space import Parameter, Space
from aro_cluster.trainers.kinds import trainer_kind
from aro_datasets.errors import AroError

_MOST = 3


def earlier_settings(
    spec: RunSpec, parameters: Sequence[Parameter], defaults: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """The earlier run's recommended and next best settings, moved into the new space.

    They are trained again: the data may differ.
    """
    run = Run.open(str(spec.earlier_run))
    if trainer_kind(run.spec) is not trainer_kind(spec):
        raise AroError(
            f"{run.store.location} tuned the trainer {run.spec.trainer}, whose settings mean something else."
        )
    winner = conclusion_of(run).trial
    if winner is None and not run.ranking:
        raise AroError(f"No trial of {run.store.location} has completed, so --from has nothing to start from.")
    start = {each.name: defaults[each.name] for each in parameters}
    space = Space(parameters)
    found: list[dict[str, Any]] = []
    others = run.course.not_out(each.trial for each in run.ranking)
    for trial in others if winner is None else [winner, *others]:
        values = start | run.values(trial)
        moved = space.settled(
            {each.name: _moved(each, values[each.name], start[each.name]) for each in parameters}
        )
        if moved not in (start, *found) and len(found) < _MOST:
            found.append(moved)
    return found


def _moved(parameter: Parameter, value: Any, default: Any) -> Any:
    """The nearest value that the parameter takes, or the default where nearness has no meaning."""
    default = parameter.nearest(default)  # An inactive parameter's may lie outside it.
    if parameter.choices is None:
        return parameter.nearest(value) if _is_number(value) else default
    if value in parameter.choices:
        return parameter.choices[parameter.choices.index(value)]  # As its own type: 2 may have been 2.0.
    if all(map(_is_number, (value, *parameter.choices))):
        return min(parameter.choices, key=lambda choice: abs(choice - value))
    return default


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
