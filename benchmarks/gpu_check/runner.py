"""Runs parts in processes of their own, each under a time limit."""

import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import click
from processes import ProcessTree

from gpu_check.results import LOG, OUT_OF_TIME, PASSED, RESULTS, SUMMARY, record, summary

_POLL_SECONDS = 0.2
_STACK_DUMP_SECONDS = 0.5
_TAIL_BYTES = 10_000


class Part(NamedTuple):
    name: str
    command: Sequence[object]
    logs: str | None = None
    """A pattern of files under the scratch folder, whose ends are kept if the part fails."""


class Stage(NamedTuple):
    seconds: float
    parts: Sequence[Part]
    """They run side by side. One that the next stage lists too is not waited for, and goes on there."""


def run_stages(stages: Sequence[Stage], out: Path, scratch: Path) -> bool:
    """Whether every part passed. A stage always has its own seconds, and also those that earlier ones left."""
    for name in (RESULTS, LOG):
        (out / name).write_bytes(b"")
    last_stage = {part.name: number for number, stage in enumerate(stages) for part in stage.parts}
    for name in last_stage:
        record(out, name, status="not run")
    due, begun = time.monotonic(), {}
    with ExitStack() as stack:
        for number, stage in enumerate(stages):
            due = max(due, time.monotonic()) + stage.seconds
            for part in (each for each in stage.parts if each.name not in begun):
                begun[part.name] = stack.enter_context(_Running(part, out, scratch))
            awaited = [name for name in begun if last_stage[name] == number]
            while not all(begun[name].status for name in awaited):
                time.sleep(_POLL_SECONDS)
                for name, each in begun.items():
                    each.watch(due if name in awaited else math.inf)
    return all(each.status == PASSED for each in begun.values())


class _Running:
    def __init__(self, part: Part, out: Path, scratch: Path) -> None:
        self._part, self._out, self._scratch = part, out, scratch
        self._began, self._aborted = time.monotonic(), 0.0
        self.status: str | None = None
        """None until it has ended."""
        self._report("running")
        descriptor, name = tempfile.mkstemp(dir=scratch)
        self._output = Path(name).open("rb")  # noqa: SIM115
        self._tree = ProcessTree(
            part.command,
            env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"},
            stdin=subprocess.DEVNULL,
            stdout=descriptor,
            stderr=descriptor,
        )
        os.close(descriptor)

    def __enter__(self) -> "_Running":
        return self

    def __exit__(self, *error: object) -> None:
        if not self.status:
            self._end("interrupted")
        self._output.close()

    def watch(self, due: float) -> None:
        """Call this often. It ends the part if its time is up."""
        if self.status:
            return
        self._tree.members()
        self._log(self._output.read())
        code, now = self._tree.leader.poll(), time.monotonic()
        if self._aborted:
            if now > self._aborted + _STACK_DUMP_SECONDS:
                self._end(OUT_OF_TIME)
        elif code is not None:
            self._end(f"failed with exit status {code}" if code else PASSED)
        elif now > due:
            self._aborted = now
            self._tree.send(signal.SIGABRT)  # Python then prints where each thread stood.

    def _end(self, status: str) -> None:
        self.status = status
        self._tree.kill()
        self._log(self._output.read())
        if self._part.logs and status != PASSED:
            for file in sorted(self._scratch.glob(self._part.logs)):
                self._log(file.name.encode() + b":\n" + file.read_bytes()[-_TAIL_BYTES:])
        self._report(status, seconds=round(time.monotonic() - self._began, 1))

    def _log(self, output: bytes) -> None:
        prefix = f"[{self._part.name} {time.monotonic() - self._began:.0f} s] ".encode()
        with (self._out / LOG).open("ab") as log:
            log.writelines(prefix + line + b"\n" for line in output.splitlines() if line.strip())

    def _report(self, status: str, **more: float) -> None:
        record(self._out, self._part.name, status=status, **more)
        (self._out / SUMMARY).write_text(summary(self._out))
        click.echo(f"{self._part.name}: {status}", err=True)
