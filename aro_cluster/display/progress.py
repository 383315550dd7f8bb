"""A search's live progress: a panel on a terminal, and plain lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from aro_cluster.display.output import printable
from aro_cluster.display.status import standing
from aro_cluster.run.ownership import Ownership
from aro_cluster.run.status import status_of

_PANEL_SECONDS = 0.5
_LOG_SECONDS = 20


@contextmanager
def live_progress(ownership: Ownership) -> Iterator[Callable[[], None]]:
    """Yields the function that brings the display up to date."""
    console, log = Console(stderr=True, soft_wrap=True), ownership.log.lines
    shown, due = 0, 0.0 if console.is_terminal else time.monotonic() + _LOG_SECONDS

    def print_news() -> None:
        nonlocal shown
        for _, text in log[shown:]:
            console.print(Text(printable(text)))
            shown += 1

    def refresh() -> None:
        nonlocal due
        print_news()
        if time.monotonic() < due:
            return
        due = time.monotonic() + (_PANEL_SECONDS if console.is_terminal else _LOG_SECONDS)
        lines = [printable(line) for line in standing(status_of(ownership.run, ownership.heartbeat()))]
        if console.is_terminal:
            live.update(Text("\n".join(["", *lines])), refresh=True)
        else:
            console.print(Text("  " + " | ".join(" ".join(line.split()) for line in lines)))

    with Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:
        try:
            yield refresh
        finally:
            print_news()
