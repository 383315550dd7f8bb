"""Writes trials.parquet and epochs.parquet. They list trials in the order of ending, and so only grow."""

from typing import Any

import pyarrow as pa

from aro_cluster.run.records import TrialEnded
from aro_cluster.run.replay import Run
from aro_datasets.storage.parquet import groups_as_parquet

_SCORES = {"fitness": pa.float64(), "map50": pa.float64(), "map50_95": pa.float64()}
_TRIAL_COLUMNS = {
    "trial": pa.int64(),
    "status": pa.string(),
    **_SCORES,
    "epochs": pa.int64(),
    "seconds": pa.float64(),
    "cause": pa.string(),
    "rabbit": pa.int64(),
    "parent": pa.int64(),
    "move": pa.string(),
    "seed": pa.int64(),
    "device": pa.string(),
    "mode": pa.string(),
}
_EPOCH_COLUMNS = {
    "trial": pa.int64(),
    "epoch": pa.int64(),
    **_SCORES,
    "loss": pa.float64(),
    "seconds": pa.float64(),
}
_VALUE_TYPES = {float: pa.float64(), int: pa.int64(), str: pa.string(), bool: pa.bool_()}


class Tables:
    """A run's tables of trials and of epochs. Each trial is converted once, however often they are written."""

    def __init__(self, run: Run) -> None:
        self._run = run
        examples = run.defaults | (run.levers.hyperparameters if run.levers else {})
        values = {f"hp.{name}": _VALUE_TYPES[type(value)] for name, value in examples.items()}
        speeds = dict.fromkeys(_speeds(run, run.defaults), pa.float64())
        self._trials = [pa.schema(_TRIAL_COLUMNS | speeds | values).empty_table()]
        self._epochs = [pa.schema(_EPOCH_COLUMNS).empty_table()]
        self.catch_up()

    def catch_up(self) -> None:
        """Adds the trials that have ended since the last call."""
        with self._run.lock:
            ended = list(self._run.ended.values())[len(self._trials) - 1 :]
        for trial in ended:
            points = [
                {**point, "trial": trial.trial, "epoch": epoch} for epoch, point in enumerate(trial.curve, 1)
            ]
            self._epochs.append(pa.Table.from_pylist(points, self._epochs[0].schema))
            self._trials.append(pa.Table.from_pylist([trial_row(self._run, trial)], self._trials[0].schema))

    def trials(self) -> pa.Table:
        return pa.concat_tables(self._trials).combine_chunks()

    def epochs(self) -> pa.Table:
        return pa.concat_tables(self._epochs).combine_chunks()

    def write(self) -> None:
        self.catch_up()
        self._run.store.write("epochs.parquet", groups_as_parquet(self._epochs))
        self._run.store.write("trials.parquet", groups_as_parquet(self._trials))


def trial_row(run: Run, trial: TrialEnded) -> dict[str, Any]:
    """A trial as the tables, the status and the report show it. A metric that it did not give is None."""
    started = run.started[trial.trial]
    return {
        "trial": trial.trial,
        "status": trial.status,
        **{score: trial.final(score) for score in _SCORES},
        "epochs": len(trial.curve),
        "seconds": trial.seconds,
        "cause": trial.cause,
        "rabbit": started.candidate.rabbit,
        "parent": started.candidate.parent,
        "move": started.candidate.move,
        "seed": started.seed,
        "device": trial.hardware[-1].device if trial.hardware else None,
        "mode": trial.hardware[-1].mode if trial.hardware else None,
        **_speeds(run, run.values(trial.trial)),
        **{f"hp.{name}": value for name, value in run.values(trial.trial).items()},
    }


def _speeds(run: Run, values: dict[str, Any]) -> dict[str, float]:
    """The columns that only a staged search has."""
    if not run.levers:
        return {}
    index, size, _ = run.levers.regime_of(values)
    return {"ms": run.levers.networks[index].ms[size], "gflops": run.levers.networks[index].gflops[size]}
