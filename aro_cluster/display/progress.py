"""A search's live progress: a panel on a terminal, and plain lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from aro_cluster.display.output import printable
from aro_cluster.display.status import progress_lines
from aro_cluster.results.status import status_of
from aro_cluster.run.heartbeat import Progress
from aro_cluster.run.log import Log
from aro_cluster.run.replay import Run

_PANEL_SECONDS = 0.5
_LOG_SECONDS = 30


@contextmanager
def live_progress(run: Run, log: Log, progress: Progress) -> Iterator[Callable[[], None]]:
    """Shows the log and the trials' progress. Yields the function that brings the display up to date."""
    console = Console(stderr=True, soft_wrap=True)
    shown, trials_shown, last = 0, len(run.ended), time.monotonic()

    def print_news() -> None:
        nonlocal shown
        for _, text in log.lines[shown:]:
            console.print(Text(printable(text)))
            shown += 1

    def refresh() -> None:
        nonlocal trials_shown, last
        print_news()
        often = console.is_terminal or trials_shown != len(run.ended)
        if time.monotonic() - last < (_PANEL_SECONDS if often else _LOG_SECONDS):
            return
        trials_shown, last = len(run.ended), time.monotonic()
        lines = [printable(line) for line in progress_lines(status_of(run, progress.heartbeat()))]
        if console.is_terminal:
            live.update(Text("\n".join(["", *lines])), refresh=True)
        else:
            console.print(Text("  " + " | ".join(" ".join(line.split()) for line in lines)))

    with Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:
        try:
            yield refresh
        finally:
            print_news()
