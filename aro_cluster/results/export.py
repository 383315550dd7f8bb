"""Exports a trial's settings, complete enough for its trainer to repeat it."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from aro_cluster.results.conclusion import conclusion_of
from aro_cluster.results.status import score_of
from aro_cluster.run.replay import Run
from aro_cluster.trainers import FITTED_LENGTH
from aro_cluster.trainers.kinds import KINDS, trainer_of
from aro_datasets.errors import AroError, refuse_unknown
from aro_datasets.storage.outputs import write_named_file

FORMS = (*dict.fromkeys(kind.export_format for kind in KINDS), "json")


class Export(NamedTuple):
    text: str
    summary: str


def exported_settings(run: Run, number: int | None = None) -> dict[str, Any]:
    """The recommended settings, or the named trial's. After a proof they repeat one of their fresh runs."""
    conclusion, trainer = conclusion_of(run), trainer_of(run)
    chosen = conclusion.exported_trial if number is None else number
    trial = None if chosen is None else run.ended.get(chosen)
    if trial is None or trial.status != "complete":
        none = "Every complete trial failed on a fresh seed" if run.ranking else "No trial has completed yet"
        which = none if number is None else f"Trial {number} has not completed"
        raise AroError(f"{which}, so there is nothing to export. `aro status` shows where the run stands.")
    values = run.values(trial.trial)
    planned = run.planned_length(trial.trial)
    recommended = trial.trial in (*conclusion.fresh_runs, conclusion.trial)
    return trainer.exported_options(values, trial) | {
        "epochs": run.length(trial.trial),
        "seed": run.started[trial.trial].seed,
        "hyperparameters": trainer.hyperparameters(values),
        "source": {
            "run": run.store.location,
            **msgspec.structs.asdict(score_of(run, trial)),
            "defaults_fitness": run.baseline and run.baseline.fitness,
            "run_finished": run.course.finished,
            "conclusion": msgspec.to_builtins(conclusion) if recommended else None,
            "mode_reasons": trial.hardware[-1].reasons if trial.hardware else (),
            "on_one_hardware": len(trial.hardware) == 1,
            "kept_its_length": all(point.get(FITTED_LENGTH) in (None, planned) for point in trial.curve),
            "data_fingerprint": run.shards.manifest.summary.fingerprint,
            "revision": network.revision if (network := trainer.network_of(values)) else run.revision,
        },
    }


def export(run: Run, form: str | None = None, output: Path | None = None, number: int | None = None) -> Export:
    """Exports the settings as text, by default in the form that the run's trainer reads."""
    trainer = trainer_of(run)
    form = form or trainer.export_format
    refuse_unknown([form], FORMS, "format")
    if form not in (trainer.export_format, "json"):
        model = trainer.settings(run.spec).model or "a model"
        raise AroError(
            f"This run tuned {model} in the trainer {run.spec.trainer}, whose learning rate and loss gains mean "
            f"something else in {form}. Use --format {trainer.export_format}."
        )
    settings = exported_settings(run, number)
    conclusion = settings["source"]["conclusion"] or {
        "trial": number,
        "summary": "Unconfirmed: it is not the run's recommendation.",
        "warning": None,
    }
    summary = " ".join(filter(None, [conclusion["summary"], conclusion["warning"]]))
    if form == "json":
        text = msgspec.json.format(msgspec.json.encode(settings)).decode() + "\n"
    else:
        command, trial = trainer.training_command("THIS_FILE"), run.ended[settings["source"]["trial"]]
        header = f"# Train with: {command}\n" if command else ""
        text = header + trainer.export_text(settings, trial, summary, output)
    if output:
        write_named_file(output, text.encode())
    return Export(text, f"Exported the settings of trial {conclusion['trial']}. {summary}")
