"""A trial's settings, complete enough for `aro train --hyp` to repeat it."""

from typing import Any

import msgspec

from aro_cluster.run.conclusion import conclusion_of
from aro_cluster.run.state import Run
from aro_cluster.run.status import score_of
from aro_datasets.errors import AroError
from aro_datasets.text import to_yaml

_HEADER = "# Train with: aro train --hyp THIS_FILE --data SRC --out DIR\n"


def exported_settings(run: Run, number: int | None = None) -> dict[str, Any]:
    """The recommended ones, unless a trial is named. After a proof they repeat the first of their fresh runs."""
    conclusion = conclusion_of(run)
    recommended = (*conclusion.fresh_runs, conclusion.trial)
    chosen = recommended[0] if number is None else number
    trial = None if chosen is None else run.ended.get(chosen)
    if trial is None or trial.status != "complete":
        which = "No trial has completed yet" if number is None else f"Trial {number} has not completed"
        raise AroError(f"{which}, so there is nothing to export. `aro status` shows where the run stands.")
    return {
        **msgspec.to_builtins(run.spec.train_options()),
        "epochs": len(trial.curve),
        "seed": run.started[trial.trial].seed,
        "weights": run.weights_location,
        **msgspec.structs.asdict(trial.hardware[-1]),
        "hyperparameters": run.values(trial.trial),
        "source": {
            "run": run.store.location,
            **msgspec.structs.asdict(score_of(trial)),
            "defaults_fitness": run.baseline and run.baseline.fitness,
            "run_finished": run.search.finished,
            "conclusion": msgspec.to_builtins(conclusion) if trial.trial in recommended else None,
            "on_one_hardware": len(trial.hardware) == 1,
            "data_fingerprint": run.shards.manifest.summary.fingerprint,
        },
    }


def render(settings: dict[str, Any], form: str) -> str:
    if form == "ultralytics":
        raise AroError(
            f"This run tuned {settings['model']} in aro's own trainer, whose learning rate and loss gains mean "
            "something else in Ultralytics. Use --format aro, and train with `aro train --hyp`."
        )
    if form == "json":
        return msgspec.json.format(msgspec.json.encode(settings)).decode() + "\n"
    return _HEADER + to_yaml(settings)
