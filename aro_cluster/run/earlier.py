"""The settings that `--from` takes over from an earlier run."""

from collections.abc import Mapping, Sequence
from typing import Any

from aro_cluster.run.conclusion import conclusion_of
from aro_cluster.run.spec import RunSpec
from aro_cluster.run.state import Run
from aro_cluster.search.space import Parameter
from aro_datasets.errors import AroError

_MOST = 3


def earlier_settings(
    spec: RunSpec, parameters: Sequence[Parameter], defaults: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Its export and its next best, moved into the new space. They are trained again: the data may differ."""
    run = Run.open(str(spec.earlier_run))
    if run.spec.trainer != spec.trainer and not (run.spec.tunes_function and spec.tunes_function):
        raise AroError(
            f"{run.store.location} tuned the trainer {run.spec.trainer}, whose settings mean something else."
        )
    winner = conclusion_of(run).trial
    if winner is None:
        raise AroError(f"No trial of {run.store.location} has completed, so --from has nothing to start from.")
    start = {each.name: defaults[each.name] for each in parameters}
    found: list[dict[str, Any]] = []
    for trial in [winner, *(each.trial for each in run.ranking)]:
        values = start | run.values(trial)
        moved = {each.name: each.nearest(values[each.name]) for each in parameters}
        if moved not in (start, *found) and len(found) < _MOST:
            found.append(moved)
    return found
