"""Prints results to standard output, and progress to standard error."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import click
import msgspec

from aro_datasets.errors import AroError, listed


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a user's file cannot command the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def result(text: str) -> None:
    click.echo(printable(text))


def result_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Aligns rows that each hold a name and then figures."""
    first, *widths = (max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True))
    return [
        f"{name!s:{first}}" + "".join(f"{cell!s:>{width + 3}}" for cell, width in zip(cells, widths, strict=True))
        for name, *cells in rows
    ]


def refuse_unreadable(errors: Sequence[str]) -> None:
    if errors:
        raise AroError(listed("These files were left out:", sorted(errors)))


@contextmanager
def progress_bar(label: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Shows a bar on a terminal. Yields the function that advances it by a count, and may set its total."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(label, total=total)
        yield lambda count, total=None: progress.update(task, advance=count, total=total)
