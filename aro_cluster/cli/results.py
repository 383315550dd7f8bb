"""aro status, aro logs, aro stop, aro export, aro report"""

from pathlib import Path

import click

from aro_cluster.cli.options import OUTPUT_FILE, json_option, run_argument
from aro_cluster.display.output import note, result, result_json


@click.command()
@run_argument
@json_option
def status(location: str, as_json: bool) -> None:
    """Show where a search stands, from any machine.

    \b
    Example:
      aro status s3://bucket/runs/first
    """
    from aro_cluster.display.status import status_lines
    from aro_cluster.results.status import current_status
    from aro_cluster.run.replay import Run

    standing = current_status(Run.open(location))
    if as_json:
        result_json(standing)
    else:
        result("\n".join(status_lines(standing)))


@click.command()
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the search ends.")
def logs(location: str, follow: bool) -> None:
    """Print what a search has logged, from any machine.

    \b
    Example:
      aro logs --follow s3://bucket/runs/first
    """
    from aro_cluster.run.log import Activity, LogReader
    from aro_cluster.run.replay import Run

    store = Run.open(location).store
    LogReader(store).follow(result, Activity(store).has_ended if follow else lambda: True)


@click.command()
@run_argument
def stop(location: str) -> None:
    """Stop a search, from any machine. It can be resumed.

    \b
    Example:
      aro stop s3://bucket/runs/first
    """
    from aro_cluster.driver import stopping
    from aro_cluster.run.replay import Run

    run = Run.open(location)
    outcome = "Stopped." if stopping.stop(run) else "It was not running."
    result(outcome if run.over else f"{outcome} Go on with: {run.resume_command()}")


@click.command()
@run_argument
@click.option(
    "--format", "form", type=click.Choice(["aro", "ultralytics", "json"]), help="By default, the run's trainer's."
)
@click.option("-o", "--output", type=OUTPUT_FILE, help="Write to this file.")
@click.option("--trial", type=int, help="Export this trial instead.")
def export(location: str, form: str | None, output: Path | None, trial: int | None) -> None:
    """Write the recommended settings, for `aro train --hyp` or `yolo train cfg=`.

    \b
    Example:
      aro export runs/first -o best.yaml
    """
    from aro_cluster.results.export import export as exported
    from aro_cluster.run.replay import Run

    text, summary = exported(Run.open(location), form, output, trial)
    if not output:
        click.echo(text, nl=False)
    note(summary)


@click.command()
@run_argument
@click.option("-o", "--output", type=OUTPUT_FILE, help="By default RUN/report.html, or for S3 ./report.html.")
def report(location: str, output: Path | None) -> None:
    """Write a search's results as one HTML page, also while it runs.

    \b
    Example:
      aro report runs/first -o report.html
    """
    from aro_cluster.report import write_report
    from aro_cluster.run.replay import Run

    result(str(write_report(Run.open(location), output)))
