"""trials.parquet and epochs.parquet. They list trials in the order of ending, and so only grow."""

import pyarrow as pa

from aro_cluster.run.records import TrialEnded
from aro_cluster.run.state import Run
from aro_datasets.parquet import parquet_bytes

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
}
_EPOCH_COLUMNS = {
    "trial": pa.int64(),
    "epoch": pa.int64(),
    **_SCORES,
    "loss": pa.float64(),
    "seconds": pa.float64(),
}
_VALUE_TYPES = {float: pa.float64(), int: pa.int64(), str: pa.string()}


def write_tables(run: Run) -> None:
    trials = list(run.ended.values())  # A copy, because the driver's thread may be adding one.
    epochs = [
        [{"trial": trial.trial, "epoch": epoch, **point} for epoch, point in enumerate(trial.curve, 1)]
        for trial in trials
    ]
    values = {f"hp.{name}": _VALUE_TYPES[type(value)] for name, value in run.defaults.items()}
    run.store.write("epochs.parquet", parquet_bytes(epochs, pa.schema(_EPOCH_COLUMNS)))
    rows = [[_trial_row(run, trial)] for trial in trials]
    run.store.write("trials.parquet", parquet_bytes(rows, pa.schema(_TRIAL_COLUMNS | values)))


def _trial_row(run: Run, trial: TrialEnded) -> dict[str, object]:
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
        **{f"hp.{name}": value for name, value in run.values(trial.trial).items()},
    }
