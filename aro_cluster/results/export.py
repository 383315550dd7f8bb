"""A trial's settings, complete enough for its trainer to repeat it."""

import shlex
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from aro_cluster.results.conclusion import conclusion_of
from aro_cluster.results.status import score_of
from aro_cluster.run.state import Run
from aro_cluster.trainers.ultralytics_space import loaders, training_arguments
from aro_datasets.errors import AroError, refuse_unknown
from aro_datasets.storage.cache import fetch
from aro_datasets.storage.outputs import OutputFolder, write_named_file
from aro_datasets.text import to_yaml

FORMS = ("aro", "ultralytics", "json")


class Export(NamedTuple):
    text: str
    summary: str


def exported_settings(run: Run, number: int | None = None) -> dict[str, Any]:
    """The recommended ones, unless a trial is named. After a proof they repeat one of their fresh runs."""
    conclusion, spec = conclusion_of(run), run.spec
    chosen = conclusion.exported_trial if number is None else number
    trial = None if chosen is None else run.ended.get(chosen)
    if trial is None or trial.status != "complete":
        none = "Every complete trial failed on a fresh seed" if run.ranking else "No trial has completed yet"
        which = none if number is None else f"Trial {number} has not completed"
        raise AroError(f"{which}, so there is nothing to export. `aro status` shows where the run stands.")
    settings = {"trainer": spec.trainer, "model": spec.model, "imgsz": spec.imgsz}
    if spec.trainer == "aro":
        settings = msgspec.to_builtins(spec.train_options()) | {"weights": run.weights_location}
        settings |= msgspec.structs.asdict(trial.hardware[-1])
        settings["graphs"] = spec.graphs or trial.hardware[-1].compile  # --no-graphs may have come after it.
    reasons = settings.pop("reasons", ())
    recommended = trial.trial in (*conclusion.fresh_runs, conclusion.trial)
    return settings | {
        "epochs": run.length(trial.trial),
        "seed": run.started[trial.trial].seed,
        "hyperparameters": run.values(trial.trial),
        "source": {
            "run": run.store.location,
            **msgspec.structs.asdict(score_of(trial)),
            "defaults_fitness": run.baseline and run.baseline.fitness,
            "run_finished": run.search.finished,
            "conclusion": msgspec.to_builtins(conclusion) if recommended else None,
            "mode_reasons": reasons,
            "on_one_hardware": len(trial.hardware) == 1,
            "data_fingerprint": run.shards.manifest.summary.fingerprint,
        },
    }


def training_command(run: Run, file: str) -> str | None:
    if run.spec.trainer == "ultralytics":
        return f"yolo train {shlex.quote(f'cfg={file}')} data=DATA.yaml"
    return None if run.spec.tunes_function else f"aro train --hyp {shlex.quote(file)} --data SRC --out DIR"


def export(run: Run, form: str | None = None, output: Path | None = None, number: int | None = None) -> Export:
    """By default, in the form that the run's trainer reads."""
    own_form = "ultralytics" if run.spec.trainer == "ultralytics" else "aro"
    form = form or own_form
    refuse_unknown([form], FORMS, "format")
    if form not in (own_form, "json"):
        raise AroError(
            f"This run tuned {run.spec.model or 'a model'} in the trainer {run.spec.trainer}, whose learning "
            f"rate and loss gains mean something else in {form}. Use --format {own_form}."
        )
    settings = exported_settings(run, number)
    conclusion = settings["source"]["conclusion"] or {
        "trial": number,
        "summary": "Unconfirmed: it is not the run's recommendation.",
        "warning": None,
    }
    summary = " ".join(filter(None, [conclusion["summary"], conclusion["warning"]]))
    command = training_command(run, "THIS_FILE")
    header = f"# Train with: {command}\n" if command else ""
    if form == "json":
        text = msgspec.json.format(msgspec.json.encode(settings)).decode() + "\n"
    elif form == "ultralytics":
        text = f"{header}# {summary}\n{_for_ultralytics(run, settings, output)}"
    else:
        text = header + to_yaml(settings)
    if output:
        write_named_file(output, text.encode())
    return Export(text, f"Exported the settings of trial {conclusion['trial']}. {summary}")


def _for_ultralytics(run: Run, settings: dict[str, Any], output: Path | None) -> str:
    """It refuses unknown keys, so the source is a comment. It reads the model's scale from the file's name."""
    model, trial = run.spec.model, run.ended[settings["source"]["trial"]]
    if output and run.spec.weights and (output.is_file() or not output.exists()):
        copy = output.absolute().with_name(f"{output.stem}-model") / Path(model).name
        content = fetch(run.store, run.spec.weights)
        if not (copy.is_file() and copy.read_bytes() == content):
            with OutputFolder(copy.parent, "export", shared=True) as folder:
                (copy := folder.place(copy.name)).write_bytes(content)
        model = str(copy)
    arguments = training_arguments(
        settings["hyperparameters"], settings["epochs"], run.spec.imgsz, settings["seed"]
    )
    last = trial.curve[-1]
    resumed = " It was resumed from a checkpoint, so a repeat will differ a little." if trial.resumed else ""
    return (
        f"# Trial {trial.trial} ended at mAP50-95 {last['map50_95']:.5f} by COCO's rules, and "
        f"{last['ultralytics_map50_95']:.5f} by Ultralytics' own.{resumed}\n"
    ) + to_yaml({"task": "detect", "model": model, **arguments, "workers": loaders(trial.hardware[-1].threads)})
