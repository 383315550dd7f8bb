"""The process of one part. Its arguments are MODULE:FUNCTION, the task, and the function's other arguments."""

import pkgutil
import sys

import msgspec

from gpu_check.task import Task

if __name__ == "__main__":
    _, function, encoded, *arguments = sys.argv
    task = msgspec.json.decode(encoded, type=Task)
    try:
        pkgutil.resolve_name(f"gpu_check.{function}")(task, *arguments)
    except Exception as error:
        task.record(problem=f"{type(error).__name__}: {error}"[:500])
        raise
