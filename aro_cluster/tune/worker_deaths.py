"""Finds out why a trial's worker died."""

import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError
from ray.tune.experiment import Trial

from aro_datasets.redaction import redacted

_REMEDY = "Use fewer --slots, a smaller --batch or --imgsz, or a lower ARO_IMAGE_MEMORY."
_MAX_CAUSE = 400


class Death(NamedTuple):
    cause: str
    out_of_memory: bool = False


class _KilledForMemoryError(RayActorError):
    pass


def survive_memory_kills(controller: Any) -> None:
    """Makes this Tuner take a kill by Ray's memory monitor as a worker's death. It would end the whole search."""

    def as_death(handle: Callable[..., None], exception: Exception, **more: Any) -> None:
        handle(exception=_KilledForMemoryError() if isinstance(exception, OutOfMemoryError) else exception, **more)

    manager = controller._actor_manager
    manager._actor_task_failed = partial(as_death, manager._actor_task_failed)
    manager._actor_start_failed = partial(as_death, manager._actor_start_failed)


def death_of(attempt: Trial) -> Death:
    """Reads the cause from Tune's own files. `Trial.get_error` reads copies, which exist only after a snapshot."""
    error: object = Path(attempt.error_file).read_text(errors="replace")
    if attempt.pickled_error_file:
        error = pickle.loads(Path(attempt.pickled_error_file).read_bytes())
    while isinstance(error, RayTaskError):  # Such as the death of a GPU's host.
        error = error.cause
    if isinstance(error, OutOfMemoryError | _KilledForMemoryError):
        return Death(f"Ray killed it, because its node ran out of memory. {_REMEDY}", out_of_memory=True)
    if isinstance(error, RayActorError) and not error.actor_init_failed:  # Ray's own account is only guesses.
        return Death(f"Its process crashed, or the system killed it for lack of memory. For the latter: {_REMEDY}")
    return Death(" ".join(redacted(str(error)).split())[-_MAX_CAUSE:])
