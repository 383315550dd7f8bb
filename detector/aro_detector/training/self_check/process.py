"""The process in which probes run, because a CUDA error spoils its process for good."""

import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from aro_detector.training.self_check.messages import Failure, Figures, Probe

COMMAND = [sys.executable, "-P", "-m", f"{__package__}.probes"]
_LONGEST_CAUSE = 300
_ENDING_SECONDS = 10


class ProbeProcess:
    """Runs probes in a child process. It starts at the first probe, and again at the first after `close`."""

    def __init__(self) -> None:
        self._process: psutil.Popen | None = None

    def run(self, probe: Probe, seconds: float) -> Figures | Failure:
        process = self._process = self._process or self._start()
        with suppress(OSError):  # Its death is in the answers.
            _send(probe, process.stdin)
        try:
            answer = self._answers.get(timeout=seconds)
        except queue.Empty:
            return Failure(f"it hung for {seconds:.0f} s")
        if answer is None:
            output = Path(self._scratch.name, "output").read_text(errors="replace").strip()
            last_line = output.rpartition("\n")[2][-_LONGEST_CAUSE:]
            return Failure(f"its process died with status {process.wait()}" + (last_line and f": {last_line}"))
        return answer

    def close(self) -> None:
        if process := self._process:
            self._process = None
            _kill_with_children(process)
            # A process that is stuck in the driver cannot be ended.
            with suppress(psutil.TimeoutExpired, OSError):
                process.wait(_ENDING_SECONDS)
                process.stdin.close()
            self._scratch.cleanup()

    def _start(self) -> psutil.Popen:
        self._scratch = tempfile.TemporaryDirectory(prefix="aro-check-", ignore_cleanup_errors=True)
        # Ray ships our code to a place that only this process knows.
        paths = os.pathsep.join(str(Path(each).absolute()) for each in sys.path if each)
        with Path(self._scratch.name, "output").open("wb") as output:
            process = psutil.Popen(
                [*COMMAND, self._scratch.name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=os.environ | {"PYTHONPATH": paths},
            )
        self._answers = _received(process.stdout)
        return process


def serve(run: Callable[[Probe], Figures]) -> None:
    """The process's side: answer probes, and end with the parent even in the middle of one."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What libraries print must not mix with the answers.
    probes = _received(os.fdopen(os.dup(0), "rb"), lambda: _kill_with_children(psutil.Process()))
    while probe := probes.get():
        answer: Figures | Failure
        try:
            answer = run(probe)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0][:_LONGEST_CAUSE]
            answer = Failure(f"{type(error).__name__}: {first_line}", isinstance(error, MemoryError))
        _send(answer, answers)


def _send(message: object, stream: IO[bytes]) -> None:
    pickle.dump(message, stream)
    stream.flush()


def _received(stream: IO[bytes], at_end: Callable[[], None] = lambda: None) -> "queue.SimpleQueue[Any]":
    """The stream's messages as they come, and None at its end."""
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def read() -> None:
        with stream, suppress(EOFError, pickle.UnpicklingError):
            while True:
                messages.put(pickle.load(stream))
        at_end()
        messages.put(None)

    threading.Thread(target=read, daemon=True).start()
    return messages


def _kill_with_children(process: psutil.Process) -> None:
    """Kill a process and those that its compiling has started."""
    with suppress(psutil.NoSuchProcess):
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()
