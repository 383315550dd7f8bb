"""A command, together with every process that it starts."""

import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

_EXIT_SECONDS = 10


class ProcessTree:
    """Starts a command, and keeps track of every process that it starts.

    They are found by session and by parent, because some outlive their parent and some leave the session.
    Call `members` often: a process that does both is known only if it was seen before.
    """

    def __init__(self, command: Sequence[object], **options: Any) -> None:
        self.leader = psutil.Popen([*map(str, command)], start_new_session=True, **options)
        self._members: set[psutil.Process] = {psutil.Process(self.leader.pid)}

    def members(self) -> set[psutil.Process]:
        """The processes that are alive."""
        if self._members:  # After the last one, the session's number is free for a stranger.
            known = {each.pid for each in self._members if each.is_running()}
            for pid in psutil.pids():
                with suppress(psutil.Error, OSError):
                    process = psutil.Process(pid)
                    if os.getsid(pid) == self.leader.pid or process.ppid() in known:
                        self._members.add(process)
                        known.add(pid)
        self._members = set(filter(_alive, self._members))
        return self._members

    def send(self, number: signal.Signals) -> None:
        for process in self.members():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self) -> None:
        """Kills them all, and returns when they have gone, so that their GPU memory is free."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.members() and time.monotonic() < deadline:
            self.send(signal.SIGKILL)
            time.sleep(0.02)
        self.leader.poll()


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
