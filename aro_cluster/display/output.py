"""Results go to standard output, and progress to standard error."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import click
import msgspec

from aro_datasets.errors import AroError, listed


def printable(text: str) -> str:
    """Names come from users' files, and must not be able to command the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def result(text: str) -> None:
    click.echo(printable(text))


def result_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """A name and then figures, in each row."""
    first, *widths = (max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True))
    return [
        f"{name!s:{first}}" + "".join(f"{cell!s:>{width + 3}}" for cell, width in zip(cells, widths, strict=True))
        for name, *cells in rows
    ]


def refuse_unreadable(errors: Sequence[str]) -> None:
    if errors:
        raise AroError(listed("These files were left out:", sorted(errors)))


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def scores(fitness: float, map50: float | None, map50_95: float | None) -> str:
    text = f"fitness {fitness:.4f}" if abs(fitness) < 1e9 else f"fitness {fitness:.4g}"
    if map50 is None or map50_95 is None:
        return text
    return f"{text} (mAP50 {map50:.4f}, mAP50-95 {map50_95:.4f})"


@contextmanager
def progress_bar(label: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yields the function that advances it by a count, and may set its total. It shows only on a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(label, total=total)
        yield lambda count, total=None: progress.update(task, advance=count, total=total)
