"""A run as one HTML page that needs nothing else."""

import re
from datetime import UTC, datetime
from pathlib import Path

import jinja2

from aro_cluster import __version__
from aro_cluster.report import charts, facts
from aro_cluster.report.scale import Scale
from aro_cluster.results.conclusion import figure, interval
from aro_cluster.results.status import current_status
from aro_cluster.run.formatting import duration, milliseconds
from aro_cluster.run.replay import Run
from aro_cluster.trainers.kinds import trainer_of
from aro_datasets.errors import AroError
from aro_datasets.storage.outputs import write_named_file
from aro_datasets.storage.store import is_remote

_NAME = "report.html"
_MADE_BY_US = re.compile(rb"aro \d\S*, \d{4}-\d\d-\d\d \d\d:\d\d UTC")


def write_report(run: Run, file: Path | None = None) -> Path:
    """Writes the page and returns its path. Without `file`, it replaces only a report of aro's own."""
    location = run.store.location
    if not file:
        file = Path("" if is_remote(location) else location, _NAME)
        if file.is_file() and not _MADE_BY_US.search(file.read_bytes()):
            raise AroError(f"{file} is not a report that aro wrote. Name a file with -o.")
    write_named_file(file, render(run).encode(errors="replace"))
    return file


def render(run: Run) -> str:
    status = current_status(run)
    importance, scale = facts.importance(run), Scale(run)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"value": facts.as_text, "duration": duration, "figure": figure, "interval": interval}
    environment.filters["milliseconds"] = milliseconds
    return environment.get_template("page.html").render(
        run=run,
        status=status,
        conclusion=status.conclusion,
        training_seconds=sum(trial.seconds for trial in run.ended.values()),
        commands=facts.commands(run, trainer_of(run).training_command("best.yaml")),
        changes=facts.changes(run, status.conclusion),
        classes=facts.classes(run, status.conclusion),
        correlations=facts.correlations(run),
        moves=facts.moves(run),
        importance=importance,
        table=facts.table(run),
        charts=charts.draw_all(run, status, importance, scale),
        scale=scale,
        leaks=run.shards.manifest.summary.leaks,
        made=f"aro {__version__}, {datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    )
