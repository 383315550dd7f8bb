"""A search's live progress: a panel on a terminal, and plain lines in a log."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from aro_cluster.cli.output import duration, printable, scores
from aro_cluster.cli.results import standing
from aro_cluster.run.ownership import Ownership
from aro_cluster.run.records import TrialEnded
from aro_cluster.run.status import score_of, status_of
from aro_cluster.search.history import Candidate

_PANEL_SECONDS = 0.5
_LOG_SECONDS = 30


@contextmanager
def live_progress(ownership: Ownership) -> Iterator[Callable[[], None]]:
    """Yields the function that brings the display up to date."""
    run = ownership.run
    console = Console(stderr=True, soft_wrap=True)
    shown, due = len(run.ended), 0.0

    def refresh() -> None:
        nonlocal shown, due
        if shown == len(run.ended) and time.monotonic() < due:
            return
        for trial in itertools.islice(run.ended.values(), shown, None):
            console.print(Text(printable(_ending(trial, run.started[trial.trial].candidate))))
        shown, due = len(run.ended), time.monotonic() + (_PANEL_SECONDS if console.is_terminal else _LOG_SECONDS)
        lines = standing(status_of(run, ownership.heartbeat()))
        if console.is_terminal:
            live.update(Text("\n".join(["", *lines])), refresh=True)
        else:
            console.print(Text("  " + " | ".join(" ".join(line.split()) for line in lines)))

    with Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:
        yield refresh


def _ending(trial: TrialEnded, candidate: Candidate) -> str:
    origin = {"given": "defaults", "proof": f"trial {candidate.parent} on a fresh seed"}.get(
        candidate.move, candidate.move
    )
    name = f"Trial {trial.trial} ({origin})"
    if trial.status != "complete":
        return f"{name} {trial.status}: {trial.cause}"
    score = score_of(trial)
    return f"{name}: {scores(score.fitness, score.map50, score.map50_95)} in {duration(trial.seconds)}"
