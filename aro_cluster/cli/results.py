"""aro status, aro export"""

import shlex
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import click

from aro_cluster.cli.options import json_option
from aro_cluster.cli.output import duration, note, result, result_json, scores
from aro_cluster.run.spec import LARGEST_BUDGET

if TYPE_CHECKING:
    from aro_cluster.run.state import Run
    from aro_cluster.run.status import Score, Status

_LISTED = 8
_WIDTH = 110


@click.command()
@click.argument("location", metavar="RUN")
@json_option
def status(location: str, as_json: bool) -> None:
    """Show where a search stands, from any machine.

    \b
    Example:
      aro status s3://bucket/runs/first
    """
    from aro_cluster.run.state import Run

    show_status(Run.open(location), as_json)


@click.command()
@click.argument("location", metavar="RUN")
@click.option(
    "--format", "form", type=click.Choice(["aro", "ultralytics", "json"]), default="aro", show_default=True
)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file.")
@click.option("--trial", type=int, help="Export this trial instead.")
def export(location: str, form: str, output: Path | None, trial: int | None) -> None:
    """Write the recommended settings, for `aro train --hyp`.

    \b
    Example:
      aro export runs/first -o best.yaml
    """
    from aro_cluster.run.export import exported_settings, render
    from aro_cluster.run.state import Run

    settings = exported_settings(Run.open(location), trial)
    text, source = render(settings, form), settings["source"]
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text, encoding="utf-8")
    else:
        click.echo(text, nl=False)
    conclusion = source["conclusion"] or {
        "trial": trial,
        "summary": "Unconfirmed: it is not the run's recommendation.",
    }
    note(f"Exported the settings of trial {conclusion['trial']}. {conclusion['summary']}")


def show_status(run: "Run", as_json: bool = False) -> None:
    from aro_cluster.run.heartbeat import live_heartbeat
    from aro_cluster.run.status import status_of

    state = status_of(run, live_heartbeat(run.store, run.driver))
    if as_json:
        result_json(state)
        return
    lines = [f"Run       {state.run} ({state.state})", *standing(state)]
    lines += [f"Problem   trial {each.trial} {each.status}: {each.cause}" for each in state.problems[-_LISTED:]]
    if state.best:
        lines.append(
            textwrap.fill(
                state.conclusion.summary, _WIDTH, initial_indent="Result    ", subsequent_indent=" " * 10
            )
        )
    lines += [f"Test      {name}: {scores(**each)}" for name, each in state.conclusion.test.items()]
    if state.state == "out of time":
        lines.append(f"Next      aro resume {shlex.quote(state.run)} --time LONGER")
    elif state.state == "interrupted":
        lines.append(f"Next      aro resume {shlex.quote(state.run)}")
    elif state.state == "finished" and state.best:
        lines.append(f"Next      aro export {shlex.quote(state.run)} -o best.yaml")
    result("\n".join(lines))


def standing(state: "Status") -> list[str]:
    counts = [f"{count} {name}" for name, count in state.trials.items() if count or name == "complete"]
    if state.state == "running":
        counts.append(f"{len(state.running)} running")
    left = f"; about {duration(state.seconds_left)} left" if state.seconds_left else ""
    budget = "" if state.time_limit and state.budget == LARGEST_BUDGET else f" of {state.budget}"
    clock = f" in {duration(state.seconds_used)} of {duration(state.time_limit)}" if state.time_limit else ""
    lines = [f"Trials    {', '.join(counts)}; {state.spent:.1f}{budget} trainings spent{clock}{left}"]
    for each in state.running[:_LISTED]:
        where = (
            f"epoch {each.epochs}/{each.length}, fitness {each.fitness:.4f}, {each.device}"
            if each.epochs
            else "starting"
        )
        lines.append(f"Running   trial {each.trial}: {where}")
    if state.defaults:
        lines.append(f"Defaults  {_score(state.defaults)}")
    if state.best and state.best == state.defaults:
        lines.append("Best      the defaults")
    elif state.best:
        lines.append(f"Best      {_score(state.best)}, on one seed")
    return lines


def _score(score: "Score") -> str:
    return f"trial {score.trial}, {scores(score.fitness, score.map50, score.map50_95)}"
