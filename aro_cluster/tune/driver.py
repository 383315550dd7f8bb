"""Runs a search's trials on Ray until its budget or its time is spent."""

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from typing import Any
from unittest import mock

from ray import tune

from aro_cluster.driver.coordinator import OutOfTimeError, check_time
from aro_cluster.driver.ownership import Ownership
from aro_cluster.run.spec import MOST_SLOTS
from aro_cluster.trainers import Objective
from aro_cluster.tune.capacity import Capacity
from aro_cluster.tune.cluster.preflight import Needs
from aro_cluster.tune.cluster.startup import ray_started
from aro_cluster.tune.run_searcher import Reports, RunScheduler, RunSearcher
from aro_cluster.tune.supervisor import Supervisor
from aro_cluster.tune.trainable import trainable

_TUNE_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # The journal stands in for Tune's logs and snapshots.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # A failed trial's, if its worker is dropped before Tune asks.
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_MAX_PENDING_TRIALS_PG": str(MOST_SLOTS),  # The searcher holds them to what the cluster has room for.
}


def drive(
    ownership: Ownership,
    objective: Objective,
    address: str | None = None,
    on_step: Callable[[], None] = lambda: None,
    needs: Needs | None = None,
) -> None:
    """`on_step` is called several times a second, to show progress. A cluster's nodes are checked for `needs`."""
    run = ownership.run

    def on_wait() -> None:
        ownership.check_stop()
        check_time(run)
        on_step()

    with ray_started(address), _quiet_tune(), tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        capacity = stack.enter_context(closing(Capacity(ownership, objective, needs)))
        stack.enter_context(suppress(OutOfTimeError))
        capacity.prepare(on_wait)
        supervisor = Supervisor(ownership, capacity, on_step)
        function = tune.with_parameters(trainable, objective=objective, run_location=run.store.location)
        tune.Tuner(
            tune.with_resources(function, _placement),
            tune_config=tune.TuneConfig(
                search_alg=RunSearcher(supervisor),
                scheduler=RunScheduler(supervisor),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="aro", storage_path=scratch, verbose=0, callbacks=[Reports(supervisor)]
            ),
        ).fit()
    if not run.over:
        raise KeyboardInterrupt  # Tune returns quietly on SIGUSR1.


def _placement(config: dict[str, Any]) -> tune.PlacementGroupFactory:
    bundle, nodes = config.get("resources", {"CPU": 1}), config.get("nodes", {})
    return tune.PlacementGroupFactory([bundle], bundle_label_selector=[nodes])


@contextmanager
def _quiet_tune() -> Iterator[None]:
    """Tune would print a traceback for each failed trial, whose cause we record and show ourselves."""
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with mock.patch.dict(os.environ, _TUNE_SETTINGS), redirect_stdout(sys.stderr):  # Ray prints its warnings.
            yield
    finally:
        logger.setLevel(level)
