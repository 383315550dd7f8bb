"""Runs a search's trials on Ray until its budget or its time is spent."""

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from unittest import mock

from ray import tune

from aro_cluster.driver.coordinator import OutOfTimeError
from aro_cluster.driver.driver import Driver
from aro_cluster.run.spec import MOST_SLOTS
from aro_cluster.trainers import RunTrainer
from aro_cluster.tune.adapter import AdapterScheduler, AdapterSteps, TuneAdapter, placement_of
from aro_cluster.tune.capacity import Capacity
from aro_cluster.tune.cluster.preflight import Needs
from aro_cluster.tune.cluster.startup import ray_started
from aro_cluster.tune.searcher import AskTellSearcher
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


def run_tuner(
    driver: Driver,
    trainer: RunTrainer,
    address: str | None = None,
    on_step: Callable[[], None] = lambda: None,
    needs: Needs | None = None,
) -> None:
    """Starts or joins Ray, waits for a node that meets `needs`, and has a Tuner run the driver's trials.

    `on_step` is called several times a second, to show progress.
    """
    run = driver.run

    def on_wait() -> None:
        driver.lease.check()
        driver.coordinator.check_time()
        on_step()

    with ray_started(address), _quiet_tune(), tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        capacity = Capacity(run, driver.lease, driver.log, driver.progress, trainer, needs)
        stack.callback(capacity.close)
        stack.enter_context(suppress(OutOfTimeError))
        capacity.prepare(on_wait)
        adapter = TuneAdapter(driver.coordinator, driver.lease, driver.log, capacity, on_step)
        function = tune.with_parameters(trainable, trainer=trainer, run_location=run.store.location)
        tune.Tuner(
            tune.with_resources(function, placement_of),
            tune_config=tune.TuneConfig(
                search_alg=AskTellSearcher(adapter),
                scheduler=AdapterScheduler(adapter),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="aro", storage_path=scratch, verbose=0, callbacks=[AdapterSteps(adapter)]
            ),
        ).fit()
    if not run.over:
        raise KeyboardInterrupt  # Tune returns quietly on SIGUSR1.


@contextmanager
def _quiet_tune() -> Iterator[None]:
    """Silences Tune, which would print a traceback for each failed trial. We show the cause ourselves."""
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with mock.patch.dict(os.environ, _TUNE_SETTINGS), redirect_stdout(sys.stderr):  # Ray prints its warnings.
            yield
    finally:
        logger.setLevel(level)
